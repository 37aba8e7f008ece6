"""Writing files that outlast a crash, and telling whether another process sees a file."""

import errno
import os
import posixpath
import time
import uuid
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

#: In a script trial's folder, the command that repeats it.
COMMAND_FILE = ".tune_sgd_command"
#: The checkpoint inside one of Tune's checkpoint folders.
CHECKPOINT_FILE = "checkpoint.pt"
#: The waits between attempts to write to storage that has failed.
RETRY_WAITS_S = (0.1, 0.5, 2.0, 5.0)
#: How a filesystem says that it has no fsync, as Windows does for folders.
_NO_FSYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EACCES, errno.EPERM)
_T = TypeVar("_T")


@contextmanager
def replacing(path: str | os.PathLike[str], durable: bool = True) -> Iterator[Path]:
    """Yields an empty file beside `path`, which takes its place if the block succeeds.

    With `durable`, even a power cut leaves either the old content or the new.
    """
    target = Path(path).expanduser().resolve()
    partial = target.with_name(f".{target.name[:100]}.{uuid.uuid4().hex}.partial")
    target.parent.mkdir(parents=True, exist_ok=True)
    partial.touch()
    try:
        yield partial
        if durable:
            sync(partial)
        partial.replace(target)
        if durable:
            sync(target.parent)
    finally:
        partial.unlink(missing_ok=True)


def sync(*paths: Path) -> None:
    """Waits until these files, or these folders' entries, are on the disk."""
    for path in paths:
        try:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            if error.errno not in _NO_FSYNC:
                raise


def retrying(write: Callable[[], _T]) -> _T:
    """Calls `write`, and tries again a few times if the storage fails."""
    for wait_s in RETRY_WAITS_S:
        try:
            return write()
        except OSError:
            time.sleep(wait_s)
    return write()


def is_whole_checkpoint(filesystem: Any, folder: str) -> bool:
    """Whether the checkpoint in `folder`, on a pyarrow filesystem, was written to its end."""
    # torch writes a zip archive, whose directory comes last.
    try:
        with filesystem.open_input_file(posixpath.join(folder, CHECKPOINT_FILE)) as file:
            return zipfile.is_zipfile(file)
    except FileNotFoundError:
        return False


@dataclass(frozen=True)
class SeenFile:
    """A path and its file's identity, so that another process can tell if it sees the same file."""

    path: str
    identity: tuple[int, ...]

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> "SeenFile":
        stat = os.stat(path)
        identity = stat.st_dev, stat.st_ino, stat.st_size, stat.st_ctime_ns
        return cls(os.path.abspath(path), identity)

    def is_here(self) -> bool:
        try:
            return self == SeenFile.at(self.path)
        except OSError:
            return False

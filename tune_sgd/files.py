"""Replacing a file whole or not at all, and telling whether another process sees a file."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

#: The checkpoint inside one of Tune's checkpoint folders.
CHECKPOINT_FILE = "checkpoint.pt"


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields an empty file beside `path`, which takes its place if the block succeeds."""
    target = Path(path).expanduser().resolve()
    partial = target.with_name(f".{target.name[:100]}.{uuid.uuid4().hex}.partial")
    target.parent.mkdir(parents=True, exist_ok=True)
    partial.touch()
    try:
        yield partial
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


@dataclass(frozen=True)
class SeenFile:
    """A file as one process saw it. Another may use the path only if it finds that same file."""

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

"""The files that the user's code reads as a trial is built, by which a sweep knows its data."""

import contextlib
import os
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

#: In a checkpoint's folder: each such file's checksum by its path, as JSON.
RECORD_FILE = "data_files.json"
_MOST_FILES = 64
#: A larger file is read in part.
_BLOCKS = 16
_BLOCK_BYTES = 1 << 20
_CODE = (".py", ".pyc", ".so", ".ipynb", ".lock", ".log")
_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/run/", f"{sys.base_prefix}/lib/")


class ReadFiles:
    """It spans a process's trials, since a warm replica does not read its data again."""

    def __init__(self) -> None:
        self._checksums: dict[str, str | None] = {}
        self._written: set[str] = set()
        self._is_installed = False
        self._is_recording = False

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        if not self._is_installed:
            self._is_installed = True
            sys.addaudithook(self._on_event)
        self._is_recording = True
        try:
            yield
        finally:
            self._is_recording = False
        for path in self._checksums.keys() - self._written:
            self._checksums[path] = self._checksums[path] or checksum_of(path)

    def checksums(self) -> dict[str, str]:
        """It leaves out the files that this process also writes, which are no input."""
        known = self._checksums.items()
        return {
            path: checksum for path, checksum in known if checksum and path not in self._written
        }

    def _on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or not isinstance(arguments[0], str | bytes | os.PathLike):
            return
        with contextlib.suppress(OSError, ValueError):
            path = os.path.abspath(os.fsdecode(arguments[0]))
            if arguments[2] & (os.O_WRONLY | os.O_RDWR):
                if self._is_recording or path in self._checksums:
                    self._written.add(path)
            elif self._is_recording and len(self._checksums) < _MOST_FILES and _may_be_data(path):
                self._checksums.setdefault(path, None)


def checksum_of(path: str) -> str | None:
    """None if there is no such file here."""
    try:
        if not Path(path).is_file():
            return None
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            checksum = 0
            for start in range(0, size, max(_BLOCK_BYTES, size // _BLOCKS)):
                file.seek(start)
                checksum = zlib.crc32(file.read(_BLOCK_BYTES), checksum)
    except OSError:
        return None
    return f"{size} {checksum:08x}"


def _may_be_data(path: str) -> bool:
    # Hidden folders hold libraries' settings and caches.
    is_library = "/." in path or "-packages/" in path or path.startswith(_SYSTEM)
    return not is_library and not path.endswith(_CODE) and os.path.isfile(path)

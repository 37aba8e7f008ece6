"""`Spool`: a checkpoint that is too large for one process's memory, on its way between them."""

import os
import tempfile
from pathlib import Path

#: The most of it that one call carries.
CHUNK_BYTES = 32 << 20


class Spool:
    """A temporary file without a name, which therefore goes when its process is killed."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        #: Other processes on this machine can open it too.
        self.path = Path(f"/proc/{os.getpid()}/fd/{self._file.fileno()}")

    def __del__(self) -> None:
        self._file.close()

    def read(self, offset: int) -> bytes:
        return os.pread(self._file.fileno(), CHUNK_BYTES, offset)

    def append(self, chunk: bytes) -> None:
        with self.path.open("ab") as file:
            file.write(chunk)


class InSpool:
    """Stands for the checkpoint that each replica has in a spool of its own."""


#: A run as it was: a checkpoint's bytes, or a sharded run's file.
Snapshot = bytes | Spool

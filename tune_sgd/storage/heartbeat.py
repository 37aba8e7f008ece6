"""The file by which a sweep shows other processes that it runs, and which trials it runs."""

import contextlib
import json
import math
import os
import socket
import time
from pathlib import Path
from typing import Any

import psutil

from tune_sgd.utils.files import replacing

_FILE = ".tune_sgd_running"
#: It is written at most so often, and at least so often while the sweep lives.
_SHORTEST_S = 0.25
_LONGEST_S = 5.0
#: Another machine cannot see the process, so it goes by the file's age.
_SILENCE_S = 60.0


class Heartbeat:
    """Shows this process as the sweep's, until `close`."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / _FILE
        began = psutil.Process().create_time()
        self._process = {"host": socket.gethostname(), "pid": os.getpid(), "began": began}
        self._trials: dict[str, str | None] = {}
        self._written_at = -math.inf
        self.beat({})

    def beat(self, trials: dict[str, str | None]) -> None:
        """`trials` has the machine of each running trial, once that is known."""
        wait_s = _LONGEST_S if trials == self._trials else _SHORTEST_S
        if time.monotonic() < self._written_at + wait_s:
            return
        self._trials = trials
        self._written_at = time.monotonic()
        # A full disk must not end the sweep here, where nothing would be lost.
        with contextlib.suppress(OSError), replacing(self._file, durable=False) as partial:
            partial.write_text(json.dumps(self._process | {"trials": trials}))

    def close(self) -> None:
        self._file.unlink(missing_ok=True)


def read(folder: Path) -> dict[str, Any] | None:
    """The `host`, `pid` and `trials` of the sweep that runs in the folder. None if none does."""
    try:
        age_s = time.time() - (folder / _FILE).stat().st_mtime
        beat: dict[str, Any] = json.loads((folder / _FILE).read_bytes())
        if beat["host"] != socket.gethostname():
            return beat if age_s < _SILENCE_S else None
        process = psutil.Process(beat["pid"])
        # Another process may have been given the same id since.
        is_same = abs(process.create_time() - beat["began"]) < 2
        return beat if is_same and process.status() != psutil.STATUS_ZOMBIE else None
    except (FileNotFoundError, ValueError, psutil.Error):
        return None

"""`ScriptProcess`: a replica's end of one running script, and of the server that forks it."""

import contextlib
import json
import os
import queue
import socket
import subprocess
import sys
import threading
import time
from multiprocessing import reduction
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, BinaryIO

from tune_sgd.errors import TuneSGDError
from tune_sgd.script.main import Launch
from tune_sgd.script.messages import MARK, PrintedMetrics

#: This package may be on a path of the replica's own, from which nothing else must come.
_SERVE = (
    "import sys; sys.path.insert(0, sys.argv[1]); import tune_sgd; del sys.path[0]; "
    "from tune_sgd.script.server import serve; serve(int(sys.argv[2]))"
)
_LONGEST_LINE = 1 << 20
_TAIL_LINES = 25
_TAIL_BYTES = 4000


def start_server() -> Connection:
    """It ends when the connection is closed, or this process is gone."""
    own, theirs = socket.socketpair()
    with theirs:
        arguments = str(Path(__file__).parents[2]), str(theirs.fileno())
        command = [sys.executable, "-P", "-c", _SERVE, *arguments]
        subprocess.run(command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], check=True)
    return Connection(own.detach())


class ScriptProcess:
    """A thread copies its output to `log`, and turns what it says into `messages`."""

    def __init__(self, server: Connection, launch: Launch, log: Path) -> None:
        self.log = log
        #: Those that the runner acts on in order: values, waiting, and the exit status.
        self.messages: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        #: The latest of each other kind of message, and the exit status.
        self.facts: dict[str, Any] = {}
        #: On the monotonic clock. None until the server has forked it.
        self.last_heard: float | None = None
        self._server = server
        self._launch = launch
        self._printed = None if launch.rank else PrintedMetrics(launch.patterns)
        file = log.open("wb", buffering=0)
        output, theirs = os.pipe()
        answers, self._answers = os.pipe()
        server.send(launch)
        for fd in (theirs, answers):
            reduction.send_handle(server, fd, os.getpid())
            os.close(fd)
        self._reader = threading.Thread(target=self._read, args=(output, file), daemon=True)
        self._reader.start()

    def go_on(self) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(self._answers, b"\n")

    def show_stack(self) -> None:
        """Has a Python script write to its log where it stands."""
        self._server.send("stack")

    def tail(self) -> str:
        with self.log.open("rb") as file:
            file.seek(max(0, self.log.stat().st_size - _TAIL_BYTES))
            text = file.read().decode(errors="replace")
        lines = [line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n")]
        mirror = self._launch.mirror
        shown = "\n".join(lines[-_TAIL_LINES:]).replace(str(mirror.inside), str(mirror.working))
        return shown.strip() or "It printed nothing."

    def close(self, is_waiting: bool) -> None:
        """Ends all its processes. One that `is_waiting` at a result is first let exit by itself."""
        os.close(self._answers)
        try:
            self._server.send("stop" if is_waiting else "end")
            fault = self._server.recv()
        except (EOFError, OSError):
            fault = "the process that started the script has died"
        self._reader.join(1)
        if fault:
            raise TuneSGDError(f"Cannot move the script's files to {self.log.parent}: {fault}.")

    def _read(self, output: int, log: BinaryIO) -> None:
        pending = b""
        with log, open(output, "rb", buffering=0) as pipe:
            while chunk := pipe.read(1 << 16):
                self.last_heard = time.monotonic()
                *lines, pending = (pending + chunk).split(b"\n")
                pending = self._take(lines, pending, log)
            self._write(log, pending)
        if "status" not in self.facts:
            self._hear({"status": None})

    def _take(self, lines: list[bytes], pending: bytes, log: BinaryIO) -> bytes:
        """Handles whole lines. Returns the start of the line that is not over."""
        shown: list[bytes] = []
        start = b""
        for line in lines:
            line, mark, message = (start + line).partition(MARK)
            start = b""
            if mark and b'"status"' not in message[:10]:
                start = line  # A message may come in the middle of a line.
            elif line or not mark:
                shown.append(line + b"\n")
                if self._printed and (values := self._printed.of(line.decode(errors="replace"))):
                    self.messages.put({"source": "print", "values": values})
            if mark:
                self._write(log, b"".join(shown))
                shown = []
                with contextlib.suppress(ValueError):  # Another process has printed into it.
                    self._hear(json.loads(message))
        pending = start + pending
        # A progress bar starts its line again and again.
        over = len(pending) if len(pending) > _LONGEST_LINE else pending.rfind(b"\r", 0, -1) + 1
        over *= MARK[:1] not in pending[:over]
        self._write(log, b"".join(shown) + pending[:over])
        return pending[over:]

    def _hear(self, message: dict[str, Any]) -> None:
        if "values" not in message:
            self.facts |= message
        if message.keys() & {"values", "waits", "status"}:
            self.messages.put(message)

    def _write(self, log: BinaryIO, content: bytes) -> None:
        # On a full disk the script must still be heard, or it would block.
        with contextlib.suppress(OSError):
            log.write(content)

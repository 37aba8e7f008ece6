"""A process beside each replica that imports torch once, and forks each trial's script.

The replica itself cannot, since it has Ray's threads and a process group. The server also outlives
a replica that is killed, for long enough to end all that the script has started.
"""

import contextlib
import ctypes
import gc
import importlib
import os
import signal
import sys
import time
from multiprocessing import reduction
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING

import psutil

from tune_sgd.script import messages

if TYPE_CHECKING:
    from tune_sgd.script.main import Launch

_PR_SET_CHILD_SUBREAPER = 36
_POLL_S = 0.01
#: How long a script that was stopped at a result has for its `finally` blocks and its trackers.
_GRACE_S = 3.0


def serve(fd: int) -> None:
    """Serves until the replica closes the connection. In each fork, it runs the script instead."""
    # Ray kills a worker's children and its process group, and this process must be in neither.
    if os.fork():
        os._exit(0)
    os.setsid()
    if sys.platform == "linux":
        # Orphans become its children, so that it finds those of the script's too.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    gc.disable()
    # The first optimizer would import it.
    importlib.import_module("torch._dynamo")
    from tune_sgd.script import main

    gc.freeze()
    gc.enable()
    replica = Connection(fd)
    while True:
        try:
            launch = replica.recv()
            output = reduction.recv_handle(replica)
            answers = reduction.recv_handle(replica)
        except (EOFError, OSError):
            os._exit(0)
        if not (script := os.fork()):
            replica.close()
            os.setpgid(0, 0)
            return main.run(launch, output, answers)
        os.close(answers)
        _supervise(replica, script, launch, output, main.STACK_SIGNAL)


def _supervise(replica: Connection, script: int, launch: "Launch", output: int, stack: int) -> None:
    """Returns when the replica says "end" or "stop", or is gone."""
    is_running = True

    def reap() -> None:
        nonlocal is_running
        if is_running and (ended := os.waitpid(script, os.WNOHANG))[0]:
            is_running = False
            messages.send(output, status=os.waitstatus_to_exitcode(ended[1]))

    with contextlib.suppress(EOFError, OSError):
        messages.send(output, is_alive=True)
        request = None
        while request not in ("end", "stop"):
            request = replica.recv() if replica.poll(_POLL_S) else None
            reap()
            if request == "stack" and is_running:
                os.kill(script, stack)
        deadline = time.monotonic() + _GRACE_S * (request == "stop")
        while is_running and time.monotonic() < deadline:
            time.sleep(_POLL_S)
            reap()
    _kill_descendants(script)
    os.close(output)
    fault = None
    try:
        if not launch.rank:
            launch.mirror.collect()
    except OSError as error:
        fault = str(error)
    with contextlib.suppress(OSError):
        replica.send(fault)


def _kill_descendants(group: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)
    while True:
        try:
            if os.waitpid(-1, os.WNOHANG)[0]:
                continue
        except ChildProcessError:
            return
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        time.sleep(_POLL_S / 10)

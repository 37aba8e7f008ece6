"""The script through which a local Ray starts its processes, on Linux.

`shim.py WORKER_SCRIPT ARGS...` asks the fork server for the worker, and where a fork would not
equal a new process, it starts the worker as Ray does. `shim.py --run COMMAND...` runs one of Ray's
agents, and `shim.py --idle` stands in for one. Each of them dies with its parent.

It starts for every worker, so it imports neither Ray nor the rest of this package.
"""

import sys

if __name__ == "__main__" and not sys.flags.safe_path:
    # Python has put this folder first, where its modules could hide the standard library's.
    del sys.path[0]

import ctypes
import json
import os
import signal
import socket
import struct

#: Environment variables. With `FORK` set to "0", workers start as new processes.
FORK = "TUNE_SGD_FORK"
SOCKET = "TUNE_SGD_FORK_SOCKET"
SETUP_SCRIPT = "TUNE_SGD_RAY_SETUP_SCRIPT"
RUN = "--run"
IDLE = "--idle"

_CONTEXT = "--serialized-runtime-env-context="
_PYTHON = "--language=PYTHON"
#: Tune sets it for every trial. It is read by Lightning, which the server does not import.
_READ_AFTER_FORK = {"PL_DISABLE_FORK"}
_PR_SET_PDEATHSIG = 1


def signal_at_death_of(parent: int, number: int) -> None:
    """Has this process get a signal when its parent ends, or now if that has happened already."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, number)
    if os.getppid() != parent:
        signal.raise_signal(number)


def peer_of(connection: socket.socket) -> int:
    """The process at the other end. An abstract socket is open to all users, so others raise."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    pid, user, _ = struct.unpack("iII", credentials)
    if user != os.geteuid():
        raise PermissionError(f"The fork server's socket was reached by user {user}.")
    return int(pid)


def variables_for_fork(context: dict[str, object]) -> dict[str, str] | None:
    """What a fork must add to its environment for this runtime env. None if that cannot do.

    Another interpreter or folder needs a new process. So does any other variable, since the
    server's modules may have read it as they were imported.
    """
    context = dict(context)
    wanted = context.pop("env_vars", None) or {}
    assert isinstance(wanted, dict)
    if context.pop("py_executable", sys.executable) != sys.executable or any(context.values()):
        return None
    changed = {name: value for name, value in wanted.items() if os.getenv(name) != value}
    return changed if changed.keys() <= _READ_AFTER_FORK else None


def _fork(arguments: list[str]) -> bool:
    """Whether the server has started the worker."""
    contexts = [each.removeprefix(_CONTEXT) for each in arguments if each.startswith(_CONTEXT)]
    variables = variables_for_fork(json.loads(contexts[0] if contexts else "{}"))
    is_usual = _PYTHON in arguments and arguments[0].endswith("default_worker.py")
    if variables is None or not is_usual or SOCKET not in os.environ:
        return False
    argv = [each for each in arguments if not each.startswith((_CONTEXT, _PYTHON))]
    request = json.dumps({"argv": argv, "environment": os.environ | variables}).encode()
    try:
        with socket.socket(socket.AF_UNIX) as server:
            server.connect(f"\0{os.environ[SOCKET]}")
            peer_of(server)
            socket.send_fds(server, [b"\n"], [sys.stdout.fileno(), sys.stderr.fileno()])
            server.sendall(request)
            server.shutdown(socket.SHUT_WR)
            return bool(server.recv(1))
    except OSError:
        # The server has ended, as it does when it finds that forking is not safe.
        return False


def _main(arguments: list[str]) -> None:
    # The raylet starts all but the dashboard.
    signal_at_death_of(int(os.getenv("RAY_RAYLET_PID") or os.getppid()), signal.SIGKILL)
    while arguments[0] == IDLE:
        signal.pause()
    if arguments[0] == RUN:
        os.execv(arguments[1], arguments[1:])
    if not _fork(arguments):
        os.execv(sys.executable, [sys.executable, os.environ[SETUP_SCRIPT], *arguments])


if __name__ == "__main__":
    _main(sys.argv[1:])

"""A process that imports torch and Tune once, and forks each of a local Ray's workers. Linux only.

Those imports take seconds, and each coordinator and replica would repeat them. The server runs none
of the user's code and never touches a GPU, so a fork equals a new process that has made the same
imports. `shim.py` is its client.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import psutil

from tune_sgd.patches.local_ray import shim

PRELOAD = (
    "ray.tune",
    # The first optimizer would import it.
    "torch._dynamo",
    "tune_sgd.pool.launchers.in_process",
    "tune_sgd.runners.function.runner",
    "tune_sgd.runners.operator.runner",
    "tune_sgd.training.switches",
    "tune_sgd.trial.function",
    "tune_sgd.trial.pytorch",
)
#: The files that a process holds once a GPU's driver has started in it: NVIDIA's, AMD's, Intel's
#: and that of Windows' Linux.
_GPU_FILES = ("/dev/nvidia", "/dev/kfd", "/dev/dri/", "/dev/dxg")
_THREADS = "OMP_NUM_THREADS"
#: The driver may find this package by a path of its own, from which nothing else must come.
_COMMAND = (
    "import sys; sys.path.insert(0, sys.argv[1]); import tune_sgd; del sys.path[0]; "
    "from tune_sgd.patches.local_ray.fork_server import serve; serve(*map(int, sys.argv[2:]))"
)


def start(environment: Mapping[str, str], log: Path) -> tuple["subprocess.Popen[bytes]", str]:
    """Returns the server and its socket's name. Workers that are asked for early wait there."""
    name = f"tune_sgd-{uuid.uuid4().hex}"
    with socket.socket(socket.AF_UNIX) as listener, log.open("wb") as output:
        listener.bind(f"\0{name}")
        listener.listen(socket.SOMAXCONN)
        arguments = [str(Path(__file__).parents[3]), str(listener.fileno()), str(os.getpid())]
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _COMMAND, *arguments],
            # Ray's name for a worker replaces its command line, and this keeps its environment.
            env={**environment, "SPT_NOENV": "1"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=[listener.fileno()],
        )
    return process, name


def serve(listener_fd: int, driver: int) -> None:
    """Runs until SIGTERM or the driver's end. In each fork, it runs the worker instead."""
    # Ctrl-C is for the driver alone, as with Ray's own processes.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    shim.signal_at_death_of(driver, signal.SIGTERM)
    environment = dict(os.environ)
    with socket.socket(fileno=listener_fd) as listener:
        _import_all()
        if hazard := fork_hazard():
            sys.exit(f"Workers start as new processes, since {hazard}.")
        signal.signal(signal.SIGTERM, _end_with_workers)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        connection = _accept_until_forked(listener)
    for number in (signal.SIGTERM, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    with connection:
        _become_worker(connection, environment)
    sys.unraisablehook = _unless_exiting
    runpy.run_path(sys.argv[0], run_name="__main__")


def fork_hazard() -> str | None:
    """Why a fork of this process would not work as a new process does."""
    if threading.active_count() > 1:
        return "an import has started a thread"
    for link in Path("/proc/self/fd").iterdir():
        if (file := os.path.realpath(link)).startswith(_GPU_FILES):
            return f"an import has opened {file}, and a GPU's driver does not survive a fork"
    return None


def _import_all() -> None:
    is_unset = _THREADS not in os.environ
    # Or NumPy would size its thread pool for the whole machine, in every worker.
    os.environ.setdefault(_THREADS, "1")
    # Imports allocate much and free little. Frozen objects also stay shared between the forks.
    gc.disable()
    for module in PRELOAD:
        importlib.import_module(module)
    if is_unset:
        del os.environ[_THREADS]
        _size_thread_pools_by_cpus()
    gc.freeze()
    gc.enable()


def _size_thread_pools_by_cpus() -> None:
    """Ray gives a task its CPUs' threads by a variable, which NumPy reads only at its import."""
    import threadpoolctl
    from ray._private import utils

    pools = threadpoolctl.ThreadpoolController().select(user_api="blas")
    set_variables = utils.set_num_threads_env_vars_if_unset

    def set_threads() -> Any:
        names = set_variables()
        if _THREADS in names and "OPENBLAS_NUM_THREADS" not in os.environ:
            pools.limit(limits=int(os.environ[_THREADS]))
        return names

    utils.set_num_threads_env_vars_if_unset = set_threads


def _accept_until_forked(listener: socket.socket) -> socket.socket:
    """Returns only in a fork, with the connection that asked for it."""
    while True:
        connection, _ = listener.accept()
        # A shim that gets no answer starts its worker by itself.
        with contextlib.suppress(OSError):
            shim.peer_of(connection)
            if not os.fork():
                return connection
        connection.close()


def _become_worker(connection: socket.socket, before_imports: Mapping[str, str]) -> None:
    """Takes on what the raylet gave the shim, and tells the shim that it may go."""
    # Ray ends a worker's subprocesses by its process group.
    os.setpgid(0, 0)
    _, streams, _, _ = socket.recv_fds(connection, 1, 2)
    for target, stream in enumerate(streams, 1):
        os.dup2(stream, target)
        os.close(stream)
    with connection.makefile("rb") as file:
        request = json.load(file)
    sys.argv = request["argv"]
    variables = request["environment"].items()
    os.environ.update({k: v for k, v in variables if before_imports.get(k) != v})
    # The raylet marks its workers as the first to be killed when memory runs out.
    with contextlib.suppress(OSError):
        score = Path(f"/proc/{shim.peer_of(connection)}/oom_score_adj").read_text()
        Path("/proc/self/oom_score_adj").write_text(score)
    # Python seeds `random` anew in a fork. These would draw the same numbers in every worker.
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].default_generator.seed()
    connection.sendall(b"\n")


def _unless_exiting(unraisable: "sys.UnraisableHookArgs") -> None:
    """Ray's SIGTERM may reach an ending worker inside a finalizer, which is not worth printing."""
    if unraisable.exc_type is not SystemExit:
        sys.__unraisablehook__(unraisable)


def _end_with_workers(*_: Any) -> None:
    for worker in psutil.Process().children():
        for kill in (os.killpg, os.kill):
            with contextlib.suppress(ProcessLookupError):
                kill(worker.pid, signal.SIGKILL)
    os._exit(0)

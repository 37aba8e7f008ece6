"""Forks Ray's worker processes from one that has imported torch and Tune.

Those imports would take most of each sweep's time. The workers are real in every other way, and a
test that is about a fresh process asks for the `cold_workers` fixture.

`worker_server.py FOLDER` is the server. Ray runs `worker_server.py FOLDER SCRIPT ARGS...` in place
of Python, and that process stands for the fork: each ends when the other does.
"""

import marshal
import os
import socket
import sys


def serving(*modules):
    """Runs a server that imports `modules` too. Gives its folder, and options for `ray.init`."""
    # Imported here, to keep each worker's stand-in quick to start.
    import contextlib
    import shlex
    import subprocess
    import tempfile
    from pathlib import Path

    @contextlib.contextmanager
    def server():
        with tempfile.TemporaryDirectory() as folder:
            command, pipe = [sys.executable, __file__, folder], subprocess.PIPE
            environment = os.environ | {"PRELOAD": " ".join(modules)}
            with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment) as process:
                process.stdout.readline()
                command.insert(1, "-S")
                yield Path(folder), {"runtime_env": {"py_executable": shlex.join(command)}}

    return server()


def ask_for_fork(folder, argv):
    if os.path.exists(f"{folder}/cold"):
        os.execv(sys.executable, [sys.executable, *argv])
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(f"{folder}/socket")
        socket.send_fds(server, [marshal.dumps((argv, dict(os.environ), os.getcwd()))], [1, 2])
        server.recv(1)


def serve(folder):
    import gc
    import select
    import signal

    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(f"{folder}/socket")
    listener.listen(64)
    print("listening", flush=True)
    gc.disable()
    for module in ("ray.tune", "torch._dynamo", *os.environ["PRELOAD"].split()):
        __import__(module)
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    # Standard input ends with the tests, even if they are killed.
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        client, _ = listener.accept()
        if not os.fork():
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            become_worker(client)
        client.close()


def become_worker(client):
    import runpy
    import threading

    request, (output, errors), *_ = socket.recv_fds(client, 1 << 20, 2)
    sys.argv, environment, folder = marshal.loads(request)
    os.setsid()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output, 1)
    os.dup2(errors, 2)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:1] = environment["PYTHONPATH"].split(os.pathsep)
    threading.Thread(target=lambda: (client.recv(1), os._exit(1)), daemon=True).start()
    runpy.run_path(sys.argv[0], run_name="__main__")
    sys.exit()


if __name__ == "__main__":
    if sys.argv[2:]:
        ask_for_fork(sys.argv[1], sys.argv[2:])
    else:
        serve(sys.argv[1])

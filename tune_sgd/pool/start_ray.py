"""`init`: the one place where this package starts or joins Ray."""

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import ray

from tune_sgd.errors import SettingsError
from tune_sgd.patches.changes import warning_if_changed

#: The options with which `init` last connected, to tell a repeated call from a changed one.
_connected: dict[str, Any] = {}
_starting = threading.Lock()


def init(**ray_options: Any) -> Any:
    """Joins a Ray cluster if there is one, and otherwise starts a Ray for this process alone.

    That Ray listens on loopback, sends no request anywhere, uses the CPUs that this process may
    use, and starts its workers quickly. `sweep` and the trainers call this by themselves. Call it
    before `tune.run`, `Tuner` or `ray.data`, which would start Ray without these precautions.

    It returns what `ray.init` returns. If Ray is running, it does nothing and returns None.

    Args:
        ray_options: Arguments of `ray.init`, such as `num_cpus=4` or `address="auto"`.

    Raises:
        SettingsError: Ray is running, and was not started with these options.
    """
    may_ignore = ray_options.pop("ignore_reinit_error", False)
    with _starting:
        if not ray.is_initialized():
            context = _in_lasting_thread(lambda: _start(ray_options))
            _connected.update(_connection(ray_options))
            return context
    if ray_options and not may_ignore and _connected != _connection(ray_options):
        raise SettingsError(
            f"Ray is already running, so {', '.join(ray_options)} cannot take effect. Call "
            "tune_sgd.init before anything else uses Ray, or call ray.shutdown() first."
        )
    return None


def _start(ray_options: dict[str, Any]) -> Any:
    with contextlib.ExitStack() as stack:
        with warning_if_changed("Ray listens on the network and asks cloud metadata addresses"):
            from tune_sgd.patches.local_ray.node import starting_locally

            stack.enter_context(starting_locally(ray_options))
        return ray.init(**ray_options)


def _in_lasting_thread(start: Callable[[], Any]) -> Any:
    """Linux kills Ray's processes when the thread that started them ends."""
    if threading.current_thread() is threading.main_thread():
        return start()
    outcome: Future[Any] = Future()

    def start_and_stay() -> None:
        try:
            outcome.set_result(start())
        except BaseException as error:
            outcome.set_exception(error)
        else:
            threading.Event().wait()

    threading.Thread(target=start_and_stay, name="tune_sgd.init", daemon=True).start()
    return outcome.result()


def _connection(ray_options: dict[str, Any]) -> dict[str, Any]:
    # Each new Ray has another node id, and each connection to a cluster another job id.
    context = ray.get_runtime_context()
    return {"options": ray_options, "node": context.get_node_id(), "job": context.get_job_id()}

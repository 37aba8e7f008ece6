"""`init`: the one place where this package starts or joins Ray."""

import contextlib
from typing import Any

import ray

from tune_sgd.errors import RAY_CHANGED, SettingsError, warn_changed

#: The options with which `init` last connected, to tell a repeated call from a changed one.
_connected: dict[str, Any] = {}


def init(**ray_options: Any) -> None:
    """Joins a Ray cluster if there is one, and otherwise starts a Ray for this process alone.

    That Ray listens on loopback, sends no request anywhere, uses the CPUs that this process may
    use, and starts its workers quickly. `sweep` and the trainers call this by themselves. Call it
    before `tune.run`, `Tuner` or `ray.data`, which would start Ray without these precautions.

    If Ray is running, it does nothing.

    Args:
        ray_options: Arguments of `ray.init`, such as `num_cpus=4` or `address="auto"`.

    Raises:
        SettingsError: Ray is already running with other options, so these cannot take effect.
    """
    may_ignore = ray_options.pop("ignore_reinit_error", False)
    if ray.is_initialized():
        is_repeated = _connected == _connection(ray_options)
        if ray_options and not (is_repeated or may_ignore):
            raise SettingsError(
                f"Ray is already running, so {', '.join(ray_options)} cannot take effect. Call "
                "tune_sgd.init before anything else uses Ray, or call ray.shutdown() first."
            )
        return
    with contextlib.ExitStack() as stack:
        try:
            from tune_sgd.pool.local_ray.node import starting_locally

            stack.enter_context(starting_locally(ray_options))
        except RAY_CHANGED as error:
            warn_changed("Ray listens on the network and asks cloud metadata addresses", error)
        ray.init(**ray_options)
    _connected.update(_connection(ray_options))


def _connection(ray_options: dict[str, Any]) -> dict[str, Any]:
    # Each new Ray has another node id, and each connection to a cluster another job id.
    context = ray.get_runtime_context()
    return {"options": ray_options, "node": context.get_node_id(), "job": context.get_job_id()}

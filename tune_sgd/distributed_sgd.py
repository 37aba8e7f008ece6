"""`DistributedSGD`: synchronous SGD one step at a time, for a driver that owns the loop."""

from __future__ import annotations

import dataclasses
import os
import pickle
import secrets
from collections.abc import Callable
from typing import Any

from tune_sgd.errors import SettingsError
from tune_sgd.pool.front import Front
from tune_sgd.pool.shipping import SharedParcel
from tune_sgd.replica import STEPWISE_WORKER
from tune_sgd.replica.batches import compacted, count_samples, slice_batch
from tune_sgd.settings import Layer, check_count, resolve
from tune_sgd.settings.checks import CHECKS, accepts, check_flag, function_of

_SHARED = (
    *("optimizer_creator", "config", "seed", "initialization_hook", "precision", "max_grad_norm"),
    *("num_workers", "use_gpu", "resources_per_worker", "strategy", "backend", "grad_shard_bytes"),
    *("find_unused_parameters", "max_retries", "timeout_s", "start_timeout_s"),
)
_CHECKS = {name: CHECKS[name] for name in _SHARED} | {
    "model_creator": function_of("worker_idx", "device_idx")
}


class DistributedSGD(Front):
    """Runs one replica for each device of each worker. A worker's devices share a machine.

    Args:
        model_creator: `f(worker_idx, device_idx)`, which returns a module whose call gives its
            mean loss. Every replica starts from the first one's weights.
        num_workers: The number of workers.
        devices_per_worker: The number of replicas that each has.
        gpu: Whether a device is a GPU, or else a CPU.
        strategy: "ps" or "ddp".
        grad_shard_bytes: The largest chunk of gradients that travels at once.
        optimizer_creator: `f(model, config)`. By default, SGD at `config.get("lr", 0.01)`.
        **settings: `config`, `seed`, `initialization_hook`, `precision`, `max_grad_norm`,
            `resources_per_worker` (for each device), `backend`, `find_unused_parameters`,
            `max_retries`, `timeout_s` and `start_timeout_s`.
    """

    def __init__(
        self,
        model_creator: Callable[[int, int], Any],
        num_workers: int,
        devices_per_worker: int = 1,
        gpu: bool = False,
        strategy: str = "ps",
        grad_shard_bytes: int | None = None,
        optimizer_creator: Callable[..., Any] | None = None,
        **settings: Any,
    ) -> None:
        devices = check_count("devices_per_worker", devices_per_worker)
        self._replicas = check_count("num_workers", num_workers) * devices
        keywords = {
            "model_creator": model_creator,
            "optimizer_creator": optimizer_creator,
            "num_workers": self._replicas,
            "use_gpu": check_flag("gpu", gpu),
            "strategy": strategy,
            "grad_shard_bytes": grad_shard_bytes,
        }
        layer = Layer.from_keywords(keywords | settings, _CHECKS).sealed(SharedParcel)
        resolved = resolve(layer, default_seed=secrets.randbits(31), required=["model_creator"])
        plan = dataclasses.replace(resolved.plan, devices_per_worker=devices)
        super().__init__(STEPWISE_WORKER, dataclasses.replace(resolved, plan=plan))

    def step(self, batch: Any = None, fetch_stats: bool = False) -> dict[str, Any] | None:
        """Makes one update. An error in it shuts the replicas down.

        Args:
            batch: A tensor, or a tuple or dict of them, which is cut among the replicas and
                passed as the module's arguments. With None, each module makes its own.
            fetch_stats: Whether to return `loss`, `global_step` and `diverged`.
        """
        return self._session.change("step", _pickled(batch), fetch_stats, fatal=True)[0]  # type: ignore[no-any-return]

    def warmup(self, batch: Any = None) -> None:
        """Makes a step and takes it back, so that the first timed step pays for no set-up."""
        self._session.change("warmup", _pickled(batch), fatal=True)

    def foreach_worker(self, fn: Callable[..., Any]) -> list[Any]:
        """Calls `fn(worker)` or `fn()` once for each worker, in the replica of its first device.

        `worker` has `worker_idx`, `device`, `model` and `optimizer`.
        """
        parameters = ("worker",) if callable(fn) and accepts(fn, 1) else ()
        return self._apply("call_with_worker", fn, parameters)

    def foreach_model(self, fn: Callable[[Any], Any]) -> list[Any]:
        """Calls `fn(model)` in every replica, and returns the results by worker, then device."""
        return self._apply("call_with_model", fn, ("model",), self._replicas)

    def for_model(self, fn: Callable[[Any], Any]) -> Any:
        """Returns `fn(model)` from the first replica. To change the model, use `foreach_model`."""
        return self._apply("call_with_model", fn, ("model",), 1)[0]

    def save_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Writes a checkpoint, whole or not at all."""
        self._session.save(path)

    def restore_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Goes on from a checkpoint, saved at any number of replicas and under either strategy."""
        self._session.load(os.fspath(path))


def _pickled(batch: Any) -> bytes | None:
    """Checks the batch here, since an error in the replicas' step would end them."""
    if batch is None:
        return None
    if not (total := count_samples(batch)):
        raise SettingsError("The batch is empty. Give step() at least one sample.")
    slice_batch(batch, range(1), total)
    return pickle.dumps(compacted(batch))

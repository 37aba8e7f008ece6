"""`DistributedSGD`: synchronous SGD one step at a time, for a driver that owns the loop."""

import os
import pickle
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from tune_sgd.data.batches import compacted, count_samples, slice_batch
from tune_sgd.errors import SettingsError
from tune_sgd.pool.base_trainer import BaseTrainer
from tune_sgd.runners.stepwise.settings import StepwiseSettings
from tune_sgd.settings.checks import accepts, check_count, check_flag
from tune_sgd.settings.declaration import declarations
from tune_sgd.settings.sources import SettingsSource

if TYPE_CHECKING:
    from tune_sgd.runners.stepwise.runner import StepwiseRunner  # noqa: F401


class DistributedSGD(BaseTrainer["StepwiseRunner"]):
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

    The other keywords are as in docs/settings.rst. `resources_per_worker` is for each device.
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
        *,
        config: Mapping[str, Any] | None = None,
        seed: int | None = None,
        initialization_hook: Callable[[], Any] | None = None,
        precision: str | None = None,
        max_grad_norm: float | None = None,
        find_unused_parameters: bool | None = None,
        sync_batch_norm: bool | None = None,
        resources_per_worker: Mapping[str, float] | None = None,
        backend: str | None = None,
        max_retries: int | None = None,
        timeout_s: float | None = None,
        start_timeout_s: float | None = None,
        **others: Any,
    ) -> None:
        given = {name: v for name, v in locals().items() if name in declarations(StepwiseSettings)}
        devices = check_count("devices_per_worker", devices_per_worker)
        given["num_workers"] = check_count("num_workers", num_workers) * devices
        given["use_gpu"] = check_flag("gpu", gpu)
        source = SettingsSource.from_keywords(StepwiseSettings, given | others)
        super().__init__(StepwiseSettings, source, replicas_per_machine=devices)

    def step(self, batch: Any = None, fetch_stats: bool = False) -> dict[str, Any] | None:
        """Makes one update. An error in it shuts the replicas down.

        Args:
            batch: A tensor, or a tuple or dict of them, which is cut among the replicas and
                passed as the module's arguments. With None, each module makes its own.
            fetch_stats: Whether to return `loss`, `global_step` and `diverged`.
        """
        pickled = _pickled(batch)
        return self._session.change(lambda runner: runner.step(pickled, fetch_stats), fatal=True)[0]

    def warmup(self, batch: Any = None) -> None:
        """Makes a step and takes it back, so that the first timed step pays for no set-up."""
        pickled = _pickled(batch)
        self._session.change(lambda runner: runner.warmup(pickled), fatal=True)

    def foreach_worker(self, fn: Callable[..., Any]) -> list[Any]:
        """Calls `fn(worker)` or `fn()` once for each worker, in the replica of its first device.

        `worker` has `worker_idx`, `device`, `model` and `optimizer`.
        """
        parameters = ("worker",) if callable(fn) and accepts(fn, 1) else ()
        return self._apply(lambda runner, code: runner.call_with_worker(code), fn, *parameters)

    def foreach_model(self, fn: Callable[[Any], Any]) -> list[Any]:
        """Calls `fn(model)` in every replica, and returns the results by worker, then device."""
        return self._apply(lambda runner, code: runner.call_with_model(code, False), fn, "model")

    def for_model(self, fn: Callable[[Any], Any]) -> Any:
        """Returns `fn(model)` from the first replica. To change the model, use `foreach_model`."""
        return self._apply(lambda runner, code: runner.call_with_model(code, True), fn, "model")[0]

    def save_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Writes a checkpoint, whole or not at all."""
        self._session.save(path)

    def restore_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Goes on from a checkpoint, saved at any number of replicas and under either strategy."""
        self._session.load(os.fspath(path))


def _pickled(batch: Any) -> bytes | None:
    """Checks and pickles a batch in the driver, since an error in a step would end the replicas."""
    if batch is None:
        return None
    total = count_samples(batch)
    if not total:
        raise SettingsError("The batch is empty. Give step() at least one sample.")
    slice_batch(batch, range(1), total)
    return pickle.dumps(compacted(batch))

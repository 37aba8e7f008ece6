"""The settings, grouped by the layer that reads them. Defaults are declared here."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tune_sgd.parcel import Parcel

DEFAULT_BATCH_SIZE = 16


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    #: The global batch. None takes the loader's, else `DEFAULT_BATCH_SIZE`.
    batch_size: int | None = None
    #: False when the user's data is already per rank.
    shard_data: bool = True
    #: Seeds `data_creator`, alike on every rank and in every trial.
    data_seed: int = 0
    #: The hyperparameters that the data depends on. None builds the data for every trial.
    data_keys: tuple[str, ...] | None = None


@dataclass(frozen=True, kw_only=True)
class StepSettings:
    #: The most samples that a replica forwards at once.
    micro_batch_size: int | None = None
    precision: str = "fp32"
    max_grad_norm: float | None = None
    scheduler_step_freq: str | None = None
    strategy: str = "ddp"
    #: The largest chunk of gradients that travels at once. None lets the strategy choose.
    grad_shard_bytes: int | None = None
    find_unused_parameters: bool = False


@dataclass(frozen=True, kw_only=True)
class PoolSettings:
    #: 0 runs one replica in the calling process.
    num_workers: int = 1
    use_gpu: bool = False
    resources_per_worker: Mapping[str, float] = field(default_factory=dict)
    backend: str = "auto"
    #: Recoveries from lost replicas, for each call.
    max_retries: int = 0
    #: How far a recovery may shrink the pool. None does not let it shrink.
    min_workers: int | None = None
    #: The longest wait for another rank.
    timeout_s: float = 1800.0
    #: The longest wait for the pool to start.
    start_timeout_s: float = 600.0

    @property
    def resources(self) -> dict[str, float]:
        """What each replica reserves."""
        wanted = {"CPU": 1.0, "GPU": float(self.use_gpu), **self.resources_per_worker}
        return {name: amount for name, amount in wanted.items() if amount}


@dataclass(frozen=True, kw_only=True)
class TrialSettings:
    coordinator_cpus: float = 1.0
    placement_strategy: str = "PACK"
    #: None trains to the end of the epoch.
    steps_per_iteration: int | None = None
    #: None validates on everything.
    validation_steps: int | None = None
    stop_on_divergence: bool = False


@dataclass(frozen=True, kw_only=True)
class ComposerSettings:
    #: Whole epochs or batches between results, in Composer's notation.
    report_interval: str = "1ep"
    #: Whether the Trainer's own loggers stay beside `RayLogger`.
    keep_loggers: bool = False


class _Code(Mapping[str, Any]):
    def __init__(self, parcels: Mapping[str, Parcel]) -> None:
        self._parcels = parcels
        self._opened: dict[str, Any] = {}

    def __getitem__(self, name: str) -> Any:
        parcel = self._parcels[name]
        if parcel.digest not in self._opened:
            self._opened[parcel.digest] = parcel.open()
        return self._opened[parcel.digest][name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._parcels)

    def __len__(self) -> int:
        return len(self._parcels)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """All that a replica needs to build a run."""

    #: For each creator, the parcel that holds it. Creators given together share one.
    code: Mapping[str, Parcel]
    #: Dicts of hyperparameters. Later ones win, key by key.
    configs: tuple[Parcel, ...]
    seed: int
    data: DataSettings
    step: StepSettings
    composer: ComposerSettings
    #: How many replicas in a row make one worker of a `DistributedSGD`.
    devices_per_worker: int = 1

    def open_code(self) -> Mapping[str, Any]:
        """New copies of the creators, each unpickled when it is first read."""
        return _Code(self.code)

    def open_config(self) -> dict[str, Any]:
        """The one plain dict that creators and operators receive."""
        config: dict[str, Any] = {}
        for parcel in self.configs:
            config.update(parcel.open())
        if self.data.batch_size is not None:
            config["batch_size"] = self.data.batch_size
        return config


@dataclass(frozen=True, kw_only=True)
class Settings:
    plan: Plan
    pool: PoolSettings
    trial: TrialSettings
    #: The `initialization_hook`. It belongs to the processes, not to a run.
    hook: Parcel | None

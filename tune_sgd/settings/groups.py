"""The settings that runners share, grouped by the layer that reads them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from tune_sgd.settings import checks
from tune_sgd.settings.declaration import setting

DEFAULT_BATCH_SIZE = 16


class Advice(NamedTuple):
    """The fixes that the check gives, in the terms of one kind of trial."""

    #: It goes on with "what the loss is a mean over".
    loss_weight: str = "override loss_weight(batch) in a TrainingOperator to return"
    summed_loss: str = ""
    lost_state: str = "Return it from the operator's state_dict, and load it in load_state_dict."
    shared_file: str = "Give each trial a path of its own."


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """What every runner takes. A runner's own settings are a subclass."""

    #: The runner as "module:Class", so that a coordinator can name it without importing torch.
    runner: ClassVar[str]
    #: Whether a trial's config may hold settings at the top level, beside hyperparameters.
    has_flat_names: ClassVar[bool] = True
    #: Added to the error for an unknown keyword, to say where else it may belong.
    keyword_hint: ClassVar[str] = ""
    #: False if another process trains, so that the replica must not take up its GPU's memory.
    trains_in_replica: ClassVar[bool] = True
    advice: ClassVar[Advice] = Advice()
    #: The check's comparisons that do not apply.
    unchecked: ClassVar[tuple[str, ...]] = ()

    config: Mapping[str, Any] | None = setting(None, checks.check_dict, shown="``{}``")
    """Hyperparameters."""
    seed: int | None = setting(None, checks.count_from_zero, shown="by trial id, else drawn")
    """Initial weights, data order and random layers. A loaded checkpoint's seed wins. Trial ids
    follow from the ``seed`` of ``sweep``."""
    initialization_hook: Callable[[], Any] | None = setting(None, checks.function_of())
    """``f()``, run once in each replica's process, before any creator. A trial with another hook
    gets new processes."""

    def for_rehearsal(self, batches: int) -> dict[str, Any]:
        """The settings that change in a rehearsal, whose iterations have so many batches."""
        return {}


@dataclass(frozen=True, kw_only=True)
class DataSettings:
    """How the data is built, batched and loaded."""

    batch_size: int | None = setting(
        None, checks.check_count, shown=f"the loader's, else {DEFAULT_BATCH_SIZE}"
    )
    """The **global** batch. It need not divide by the worker count."""
    dataloader_config: Mapping[str, Any] | None = setting(None, checks.loader_options, code=True)
    """``DataLoader`` keywords. Those that set the order, and ``drop_last``, apply to training
    only."""
    shard_data: bool = setting(True, checks.check_flag)
    """``False`` if data is already per rank."""
    data_seed: int = setting(0, checks.count_from_zero)
    """Seeds ``data_creator`` and validation's loading, alike on every rank and in every trial."""
    data_keys: Sequence[str] | None = setting(None, checks.names)
    """The hyperparameters that the data depends on. If given (``()`` too), a warm replica keeps its
    data while they are unchanged, and ``data_creator`` raises on reading another."""
    validation_samples: int | None = setting(None, checks.check_count, shown="all", flat=False)
    """Validates on the first so many samples, whatever the batch size. In a trial's config it goes
    under the key ``"tune_sgd"``."""
    shard_validation: bool | None = setting(
        None, checks.check_flag, shown="if your code calls ``all_reduce``", flat=False
    )
    """``True`` splits the data of your own validation code among the ranks, which is faster, and
    right for means only. With ``False`` each rank reads it all. In a trial's config it goes under
    the key ``"tune_sgd"``."""


@dataclass(frozen=True, kw_only=True)
class StrategySettings:
    """How gradients are computed, exchanged and applied."""

    strategy: str = setting("ddp", checks.one_of("ddp", "ps", "fsdp", simple="ddp"))
    """``"ps"`` is a sharded parameter server. ``"fsdp"`` shards the weights too: see
    `Large models <large-models.rst>`__. ``"simple"`` means ``"ddp"``."""
    precision: str = setting("fp32", checks.one_of("fp32", "bf16", "fp16"))
    """``"bf16"`` or ``"fp16"``, by ``torch.amp``."""
    max_grad_norm: float | None = setting(None, checks.positive)
    """Clips the averaged gradient."""
    grad_shard_bytes: int | None = setting(None, checks.check_count, shown="by strategy")
    """The largest chunk of gradients that travels at once."""
    find_unused_parameters: bool = setting(False, checks.check_flag)
    """For models whose forward pass skips trainable parameters."""
    sync_batch_norm: bool | None = setting(
        None, checks.check_flag, shown="for parts of under 16 samples", flat=False
    )
    """Whether BatchNorm takes the statistics of the whole batch, or of a worker's part. See
    `Data and exactness <data.rst#batchnorm>`__. In a trial's config it goes under the key
    ``"tune_sgd"``."""


@dataclass(frozen=True, kw_only=True)
class TrainingSettings(StrategySettings, DataSettings):
    """The settings of a training loop that tune_sgd runs itself."""

    micro_batch_size: int | None = setting(None, checks.check_count)
    """The most samples that a replica forwards at once. Gradients accumulate."""
    scheduler_step_freq: str | None = setting(
        None,
        checks.one_of("batch", "update", "epoch", "validation", "manual"),
        shown="needed with a scheduler",
    )
    """``"batch"``, ``"update"`` (after each real ``optimizer.step()``, for loops that accumulate),
    ``"epoch"``, ``"validation"`` or ``"manual"``. ``ReduceLROnPlateau`` is given
    ``val_loss`` after each validation unless this is ``"manual"``."""
    use_fp16: bool = setting(False, checks.check_flag)
    """Means ``precision="fp16"``."""
    fsdp_wrap: Sequence[type | str] | None = setting(
        None, checks.classes, code=True, flat=False, shown="the repeated blocks"
    )
    """Under ``"fsdp"``, the module classes, or their names, whose weights are gathered one module
    at a time. In a trial's config it goes under the key ``"tune_sgd"``."""
    checkpoint_frozen: bool = setting(True, checks.check_flag, flat=False)
    """``False`` leaves a frozen backbone out of `checkpoints <checkpoints.rst>`__ and recovery's
    snapshots. In a trial's config it goes under the key ``"tune_sgd"``."""


@dataclass(frozen=True, kw_only=True)
class ReplicaSettings:
    """How many replicas there are, what each reserves, and how long they wait."""

    num_workers: int = setting(1, checks.count_from_zero)
    """0 runs one replica in the calling process, for debuggers and tiny models."""
    use_gpu: bool = setting(False, checks.check_flag)
    """One GPU for each replica."""
    resources_per_worker: Mapping[str, float] = setting({}, checks.resources, shown="1 CPU")
    """Ray resources, such as ``{"CPU": 4, "GPU": 0.5}``. Torch's threads follow the CPUs."""
    backend: str = setting("auto", checks.one_of("auto", "gloo", "nccl", "shm"))
    """``"nccl"`` on whole GPUs, ``"shm"`` for CPU replicas on one machine, else ``"gloo"``."""
    max_retries: int = setting(0, checks.count_from_zero)
    """Recoveries from lost replicas, for each call."""
    timeout_s: float = setting(1800.0, checks.positive)
    """The longest wait for another rank."""
    start_timeout_s: float = setting(600.0, checks.positive)
    """The longest wait for the pool to start."""

    @property
    def resources(self) -> dict[str, float]:
        """What each replica reserves."""
        wanted = {"CPU": 1.0, "GPU": float(self.use_gpu), **self.resources_per_worker}
        return {name: amount for name, amount in wanted.items() if amount}


@dataclass(frozen=True, kw_only=True)
class PoolSettings(ReplicaSettings):
    """The settings of a pool whose number of replicas can change."""

    num_replicas: int | None = setting(None, checks.count_from_zero, alias_of="num_workers")
    """Means ``num_workers``."""
    min_workers: int | None = setting(None, checks.check_count, shown="``num_workers``")
    """How far a recovery may shrink the pool."""


@dataclass(frozen=True, kw_only=True)
class TrialSettings:
    """The settings that only a Tune trial takes."""

    coordinator_cpus: float = setting(1.0, checks.amount, shown="1, and 0 under ``sweep``")
    """A trial reserves this, plus one bundle for each worker. 0 fits 2 workers on 2 CPUs. With
    ``num_workers=0`` it reserves one bundle that serves as both."""
    placement_strategy: str = setting(
        "PACK", checks.one_of("PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD")
    )
    """One of Ray's placement-group strategies."""
    check: bool = setting(True, checks.check_flag, flat=False)
    """``False`` skips `the check <check.rst>`__. In a trial's config it goes under the key
    ``"tune_sgd"``."""
    stop_on_divergence: bool = setting(False, checks.check_flag)
    """Ends a diverged trial. Under PBT that shrinks the population: no clone replaces it.
    ``sweep`` turns it on under ASHA."""
    max_workers: int | None = setting(None, checks.check_count, shown="``num_workers``", flat=False)
    """How far a trial may grow, outside its reservation, into workers that no other trial wants.
    See `Using idle workers <workers.rst>`__. In a trial's config it goes
    under the key ``"tune_sgd"``."""

"""What the lower layers know of a rehearsal: one short run of the check in `tune_sgd.checks`."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

from tune_sgd.utils.config_reads import ConfigReads

#: The batches that a rehearsal reads of each epoch and of each validation.
BATCHES = 3


@dataclass(frozen=True)
class Rehearsal:
    """How one run is to differ from the trial."""

    #: A temporary folder for all runs of one check. It holds their `trial.folder`.
    scratch: str
    #: The trial's number of workers, also in a run on one.
    workers: int
    #: Whether its numbers will be compared with another run's, so that chance must be removed.
    is_compared: bool
    #: Good code can fail under either of these, and is then rehearsed without it.
    cuts_validation: bool = True
    watches_config: bool = True
    #: Seeds every step on every rank.
    draws: int = 0
    #: Above 0 in a control run, which shows how far chance and rounding move the numbers. That
    #: run changes each weight by about this fraction, and shuffles each rank's part of a batch.
    jitter: float = 0.0
    #: Whether rank 0 takes three times as long, which shows the metrics that measure time.
    is_slowed: bool = False


@dataclass
class Running:
    """The rehearsal that is running in this process."""

    plan: Rehearsal
    #: For each thread that trains.
    in_thread: Callable[[], AbstractContextManager[object]] = contextlib.nullcontext
    #: False while the user's code builds its model and data, and while a batch is loaded.
    is_training: bool = False
    is_loading: bool = False
    #: Where this rank's samples stand in the current global batch, and that batch's length.
    rows: list[int] = field(default_factory=list)
    total: int = 0
    #: The role and length of each global batch so far.
    batches: list[tuple[str, int]] = field(default_factory=list)
    #: For each of them, the shapes of a sample in this rank's part, which show its padding.
    widths: list[object] = field(default_factory=list)
    #: Whether each rank reads data of its own, and whether a control run cannot shuffle a batch.
    has_data_per_rank: bool = False
    has_fixed_batches: bool = False
    reads: ConfigReads = field(default_factory=ConfigReads)
    #: By a metric's key, or "loss" or "autograd.grad", the user's line that it came from.
    lines: dict[str, str] = field(default_factory=dict)

    @property
    def removes_chance(self) -> bool:
        return self.plan.is_compared and self.is_training and not self.is_loading


running: Running | None = None


def in_thread() -> AbstractContextManager[object]:
    return contextlib.nullcontext() if running is None else running.in_thread()


def removes_chance() -> bool:
    return running is not None and running.removes_chance


def sees_cut_data() -> bool:
    """Whether what the user's code makes now may come from a part of the data only."""
    return running is not None and (running.is_training or bool(running.batches))

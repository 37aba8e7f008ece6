"""What one rank has seen in a rehearsal. It imports no torch, since the coordinator reads it."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tune_sgd.utils.config_reads import ConfigReads


class Update(NamedTuple):
    """One call of an optimizer's `step`."""

    #: This rank's part of a sketch of the gradients. The ranks' parts add up to the whole.
    gradients: np.ndarray
    rates: tuple[float, ...]


@dataclass
class Iteration:
    """The work up to one result."""

    #: The first few, and how many there were.
    updates: list[Update] = field(default_factory=list)
    update_count: int = 0
    #: As in `Update`: how the weights have changed, and the gradients that wait for an update.
    change: np.ndarray = field(default_factory=lambda: np.zeros(0))
    pending: np.ndarray = field(default_factory=lambda: np.zeros(0))
    #: Equal in two runs if they have drawn the same random numbers for the same samples.
    draws: int = 0


class Written(NamedTuple):
    """A file outside the trial's folder that a run has written anew."""

    line: str
    is_model: bool
    is_in_loop: bool
    checksum: int | None = None


@dataclass
class Notes:
    """All of one run."""

    iterations: list[Iteration]
    #: As in `tune_sgd.utils.rehearsal.Running`.
    batches: list[tuple[str, int]]
    widths: list[object]
    reads: ConfigReads
    lines: dict[str, str]
    #: Why the run depends on its number of workers by design, if it does.
    depends_on_ranks: str | None
    #: Whether it has computed with fewer digits than float32 has.
    is_coarse: bool
    #: Whether a control run could not shuffle its batches.
    has_fixed_batches: bool
    #: Whether it was ended for making too many updates without a result.
    is_cut_off: bool
    written: dict[str, Written]
    #: The files that it has read after someone wrote them during the run.
    read_back: set[str]
    #: In bytes: how much this process has grown, and what its machine has left.
    memory: int
    free_memory: int

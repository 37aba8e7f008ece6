"""`OperatorState`: a `TrainState` that also knows the batch which its operator is working on."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, NoReturn

import torch

from tune_sgd.errors import SettingsError
from tune_sgd.runners.operator.virtual_ranks import VirtualRanks
from tune_sgd.strategies.batch_statistics import BatchStatistics
from tune_sgd.strategies.muting import mute
from tune_sgd.training.joins import WHOLE_SET, Reading
from tune_sgd.training.state import TrainState


class Step(NamedTuple):
    """The batch that this rank is working on."""

    batch: Any = None
    size: int = 0
    #: The samples that count: 0 for a padding batch.
    samples: int = 0
    #: What its loss is a mean over. A tensor, if it is on a GPU and only the metrics need it.
    weight: Any = 0.0
    #: The place of its global batch in the epoch.
    batch_idx: int = 0
    #: How many batches this call handed out before it.
    ordinal: int = 0
    #: The batch before it moved to the device. Reading this one waits for nothing.
    on_host: Any = None


class OperatorState(TrainState):
    """What it adds lasts for one call, and is in no checkpoint."""

    step = Step()
    #: Set as the run is built.
    statistics: BatchStatistics
    #: Set under `virtual_workers`.
    virtual: VirtualRanks | None = None
    #: Whether this rank's loss counts for nothing in this step, though its samples do.
    is_muted = False
    #: Whether the first step drew random numbers. None until it is over.
    draws: bool | None = None
    #: Whether every rank reads all batches of the running pass, and if that is by default.
    reads_whole = False
    is_whole_by_default = False

    @property
    def is_split(self) -> bool:
        """Whether a global batch is cut among several ranks, real or virtual."""
        return (self.virtual or self.strategy.comm).size > 1

    @property
    def rank_and_size(self) -> tuple[int, int]:
        """The replica's rank and world size, or during a virtual rank's turn the virtual ones."""
        if self.virtual is not None and self.virtual.current is not None:
            return self.virtual.current, self.virtual.size
        return self.strategy.comm.rank, self.strategy.comm.size

    def before_backward(self, loss: torch.Tensor | None) -> None:
        """Collective."""
        self.statistics.wait()
        if self.is_muted and loss is not None and loss.requires_grad:
            mute(loss)

    def reading(self) -> Reading:
        if self.reads_whole:
            return "whole"
        return None if self.step.batch is None else "part"

    def why_not_join(self) -> str | None:
        return WHOLE_SET if self.reads_whole and self.is_whole_by_default else None

    def is_alike(self, value: Any) -> bool:
        return len(set(self.strategy.comm.gather(value))) == 1

    def switch_to(self, rank: int | None) -> None:
        """Begins that rank's turn if it is a virtual one. None ends the turn."""
        if self.virtual is not None and not self.reads_whole:
            self.virtual.switch_to(rank)

    @contextmanager
    def running_loop(self, reads_whole: bool = False) -> Iterator[None]:
        """Wraps one pass over training, validation or other data, and then forgets its batch."""
        if self.virtual is not None:
            self.virtual.begin_call()
        self.reads_whole = reads_whole
        try:
            yield
        finally:
            self.statistics.end()
            self.reads_whole = False
            self.step = Step()
            if self.virtual is not None:
                self.virtual.end_call()


class VirtualBatch:
    """What `train_batch` gets in place of a batch. It can only be passed on to the default."""

    def __init__(self, turns: list[tuple[int, Step, float]]) -> None:
        #: Each virtual rank, its `Step`, and its fraction of this replica's loss.
        self.turns = turns

    def __getitem__(self, *args: Any) -> NoReturn:
        raise own_step_error()

    __iter__ = __getitem__
    __len__ = __getitem__
    __getattr__ = __getitem__

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise own_step_error()


def own_step_error() -> SettingsError:
    return SettingsError(
        "virtual_workers runs several ranks' parts of a batch before one update, so the operator "
        "cannot make its own step or read the batch in train_batch or train_epoch. Move that work "
        "to compute_loss and pass the batch on to the default, or leave out virtual_workers."
    )

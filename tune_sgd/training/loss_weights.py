"""What each part of a batch counts for, when it is split among ranks or into micro-batches."""

import math
from typing import Any, Literal, Protocol

import torch

from tune_sgd.data.batches import count_samples, slice_batch
from tune_sgd.data.splitting import even_parts
from tune_sgd.errors import SettingsError
from tune_sgd.training import default_loss
from tune_sgd.training.loss_check import LossCheck
from tune_sgd.training.optimizer_state import is_stock
from tune_sgd.training.state import TrainState

#: How the ranks learn each other's weights. "samples": they are the sample counts, which all know.
#: "shared": by an all-gather in each step. "checked": each rank checks that its own is its count.
Weighing = Literal["samples", "checked", "shared"]


class _Operator(Protocol):
    criterion: Any

    def loss_weight(self, batch: Any) -> float | torch.Tensor: ...


class LossWeights:
    def __init__(
        self, operator: _Operator, state: TrainState, overridden: set[str], micro_size: int | None
    ) -> None:
        """`overridden` names the hooks that the operator overrides."""
        self.micro_batch_size = micro_size
        self._operator = operator
        self._state = state
        self._own_weight = "loss_weight" in overridden
        self._own_loss = "compute_loss" in overridden
        self._own_steps = bool({"train_batch", "train_epoch"} & overridden)
        #: The criterion of a run without a loss_creator, to tell it from one that the user chose.
        self.fallback_criterion = torch.nn.MSELoss()
        #: Set for the call of `train` that is running, if its losses need checking.
        self.check: LossCheck | None = None
        self._check = LossCheck()

    def begin_training(self) -> None:
        """Turns the check on if the batch is split, and the loss is neither known nor declared."""
        criterion = self._operator.criterion
        is_known = is_stock(criterion) and criterion is not self.fallback_criterion
        is_split = self._state.strategy.comm.size > 1 or self.micro_batch_size
        is_unsure = self._own_loss or self._own_steps or not is_known
        self.check = self._check if is_split and is_unsure and not self._own_weight else None

    def note_loss(self, loss: torch.Tensor, batch: Any, fraction: float, number: int = 0) -> None:
        """Before the backward pass `number` of this step, which is on `fraction` of its batch."""
        step = self._state.step
        if self.check is not None and step.samples:
            place = self._state.position.global_step, number
            self.check.note(loss, place, self._size_of(batch), step.weight * fraction)

    def weighing(self, batch: Any, whole_data: Any = None) -> Weighing:
        """For batches like this one. `whole_data` is all samples as one batch, if at hand."""
        if (count := self._target_count(batch)) is None:
            return "shared" if self._own_weight else "samples"
        if self._own_weight or count.is_uneven_by_design(batch):
            return "shared"
        if whole_data is None:
            return "shared" if self._state.strategy.comm.backend == "shm" else "checked"
        if default_loss.has_ignored_targets(whole_data):
            return "shared"
        # An operator's own step or loop may change the data after this search.
        return "checked" if self._own_steps else "samples"

    def default_weight(self, batch: Any) -> float | torch.Tensor:
        count = self._target_count(batch)
        return self._size_of(batch) if count is None else count.of(batch)

    def weight_of(self, batch: Any) -> float:
        weight = self._operator.loss_weight(batch)
        try:
            number = float(weight)
        except (TypeError, ValueError, RuntimeError):
            number = math.nan
        if not 0 <= number < math.inf:
            raise SettingsError(f"loss_weight returned {weight!r}. Expected one number, 0 or more.")
        return number

    def micro_batches(self, batch: Any) -> list[tuple[Any, float]]:
        """The parts to forward one by one, each with its fraction of the batch's loss."""
        if (most := self.micro_batch_size) is None or (size := self._size_of(batch)) <= most:
            return [(batch, 1.0)]
        count = math.ceil(size / most)
        if self._state.strategy.buffers.has_batch_norm:
            count = min(count, size // 2)
        ranges = even_parts(size, count)
        parts = [slice_batch(batch, each, size) for each in ranges]
        by_samples = self.weighing(batch) == "samples"
        weights = list(map(len, ranges) if by_samples else map(self.weight_of, parts))
        total = sum(weights) or 1.0
        return [(part, weight / total) for part, weight in zip(parts, weights, strict=True)]

    def _target_count(self, batch: Any) -> default_loss.TargetCount | None:
        if self._own_loss:
            return None
        criterion, model = self._operator.criterion, self._state.strategy.models[0]
        given = None if criterion is self.fallback_criterion else criterion
        return default_loss.target_count(given, model, batch)

    def _size_of(self, batch: Any) -> int:
        step = self._state.step
        return step.size if batch is step.batch else count_samples(batch)

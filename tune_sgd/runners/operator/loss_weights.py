"""What each part of a batch counts for, when it is split among ranks or into micro-batches."""

import math
from typing import Any, Literal, Protocol

import torch

from tune_sgd.data.batches import count_samples, slice_batch
from tune_sgd.data.splitting import even_parts
from tune_sgd.errors import SettingsError
from tune_sgd.runners.operator import default_loss
from tune_sgd.runners.operator.state import OperatorState, Step
from tune_sgd.training.gradients import as_weight
from tune_sgd.training.optimizer_state import is_stock

#: How the ranks learn each other's weights. "samples": they are the sample counts, which all know.
#: "shared": by an all-gather in each step. "checked": each rank checks that its own is its count.
Weighing = Literal["samples", "checked", "shared"]


class _Operator(Protocol):
    criterion: Any

    def loss_weight(self, batch: Any) -> float | torch.Tensor: ...


class LossWeights:
    """Finds what an operator's loss is a mean over: samples, targets, or its `loss_weight`."""

    def __init__(
        self,
        operator: _Operator,
        state: OperatorState,
        overridden: set[str],
        micro_size: int | None,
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
        #: Whether a training pass holds a collective, so that all ranks must make equally many.
        self.are_parts_collective = False
        #: Class weights on a GPU, their version, and their copy on the CPU.
        self._class_weights: tuple[Any, int, Any] = None, 0, None

    @property
    def is_loss_known(self) -> bool:
        """Whether it is one of torch's, so that it is known what the loss is a mean over."""
        criterion = self._operator.criterion
        is_given = is_stock(criterion) and criterion is not self.fallback_criterion
        is_mean = getattr(criterion, "reduction", None) in ("mean", "batchmean")
        return is_given and is_mean and not (self._own_loss or self._own_steps)

    def begin_training(self) -> None:
        self._class_weights = (None, 0, None)

    def weighing(self, batch: Any, whole_data: Any = None) -> Weighing:
        """For batches like this one. `whole_data` is all samples as one batch, if at hand."""
        if (count := self._target_count(batch)) is None:
            return "shared" if self._own_weight else "samples"
        if self._own_weight or count.is_uneven_by_design(batch):
            return "shared"
        if whole_data is None:
            # Under virtual_workers, the back end must not decide whether a run is refused.
            comm = self._state.strategy.comm
            is_virtual = self._state.virtual is not None
            is_cheap = comm.device.type == "cpu" if is_virtual else comm.backend == "shm"
            return "shared" if is_cheap else "checked"
        if default_loss.has_ignored_targets(whole_data):
            return "shared"
        # An operator's own step or loop may change the data after this search.
        return "checked" if self._own_steps else "samples"

    def default_weight(self, batch: Any) -> float | torch.Tensor:
        if (count := self._target_count(batch)) is None:
            return self._size_of(batch)
        weights = count.weight
        if weights is not None and not weights.is_cpu and default_loss.target_of(batch).is_cpu:
            if self._class_weights[0] is not weights or self._class_weights[1] != weights._version:
                self._class_weights = weights, weights._version, weights.cpu()
            count = count._replace(weight=self._class_weights[2])
        return count.of(batch)

    def weight_of_step(self, step: Step, is_needed_now: bool) -> float | torch.Tensor:
        """Reading a number from a GPU would leave it idle, so that is put off where it can be."""
        weight = self._operator.loss_weight(step.batch if self._own_weight else step.on_host)
        can_wait = torch.is_tensor(weight) and not weight.is_cpu and weight.numel() == 1
        return weight if can_wait and not is_needed_now else checked_weight(weight)

    def weight_of(self, batch: Any) -> float:
        return checked_weight(self._operator.loss_weight(batch))

    def micro_batches(self, batch: Any, training: bool = False) -> list[tuple[Any, float]]:
        """The parts to forward one by one, each with its fraction of the batch's loss."""
        if (most := self.micro_batch_size) is None:
            return [(batch, 1.0)]
        size = self._size_of(batch)
        strategy = self._state.strategy
        step = self._state.step
        count = math.ceil(size / most)
        if training and self.are_parts_collective:
            sizes = strategy.comm.gather(size)
            count = min(math.ceil(max(sizes) / most), *sizes)
        elif strategy.buffers.has_batch_norm:
            count = min(count, size // 2)
        if count <= 1:
            return [(batch, 1.0)]
        ranges = even_parts(size, count)
        parts = [slice_batch(batch, each, size) for each in ranges]
        counted = parts
        by_samples = self.weighing(batch) == "samples"
        is_as_loaded = batch is step.batch and not (self._own_weight or self._own_steps)
        if is_as_loaded and not by_samples and step.on_host is not batch:
            counted = [slice_batch(step.on_host, each, size) for each in ranges]
        weights = list(map(len, ranges) if by_samples else map(self.weight_of, counted))
        total = sum(weights) or 1.0
        return [(part, weight / total) for part, weight in zip(parts, weights, strict=True)]

    def _target_count(self, batch: Any) -> default_loss.TargetCount | None:
        if self._own_loss:
            return None
        criterion = self._operator.criterion
        model = self._state.strategy.models[0]
        given = None if criterion is self.fallback_criterion else criterion
        return default_loss.target_count(given, model, batch)

    def _size_of(self, batch: Any) -> int:
        step = self._state.step
        return step.size if batch is step.batch else count_samples(batch)


def checked_weight(weight: Any) -> float:
    number = as_weight(weight)
    if not isinstance(number, float):
        raise SettingsError(f"loss_weight returned {weight!r}. Expected one number, 0 or more.")
    return number

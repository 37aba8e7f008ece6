"""`FunctionJoins`: which data a function's ranks hold, when its own code joins them."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tune_sgd.runners.function.loop import FunctionLoop
from tune_sgd.strategies.differentiable import gather_rows
from tune_sgd.training.joins import WHOLE_SET, Reading, watching_joins
from tune_sgd.training.own_collectives import names_a_collective
from tune_sgd.training.user_code import mistake, user_frames


class FunctionJoins:
    """Serves `trial.gather`, and is the `Reader` of `watching_joins`."""

    def __init__(self, loop: FunctionLoop) -> None:
        #: Whether `prepare_eval` cuts its loaders among the ranks.
        self.splits_validation = bool(loop.settings.shard_validation)
        self._loop = loop
        self._comm = loop.prepared.comm
        #: The calls of `gather`, each by its stack, at which the ranks have had different rows.
        self._uneven_calls: set[tuple[Any, ...]] = set()

    def watching(self, train: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
        """Around the call of the user's function."""
        if self._comm.size == 1:
            return contextlib.nullcontext()
        if self._loop.settings.shard_validation is None:
            self.splits_validation = names_a_collective([train])
            self._loop.reports.doubts_split = self.splits_validation
        return watching_joins(self)

    def reading(self) -> Reading:
        loop = self._loop
        if loop.is_evaluating:
            return "whole" if loop.evaluates_whole else "part"
        if loop.batch is None:
            return None
        # A loop that counts steps also evaluates inside one, perhaps on a loader of its own.
        is_training = torch.is_grad_enabled() or any(
            model.training for model in loop.prepared.strategy.models
        )
        return "part" if is_training and not self._follows_whole_pass else None

    def why_not_join(self) -> str | None:
        is_default = self._loop.settings.shard_validation is None and not self.splits_validation
        return WHOLE_SET if is_default and self._follows_whole_pass else None

    def is_alike(self, value: Any) -> bool:
        return len(set(self._comm.at("a torchmetrics compute()").gather(value))) == 1

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        rows: torch.Tensor = torch.atleast_1d(tensor)
        loop = self._loop
        if self._comm.size == 1 or self.reading() == "whole":
            return rows.clone()
        if loop.is_evaluating:
            raise mistake(
                "gather is inside an evaluation loop that is split, where the ranks may have "
                "different numbers of batches. Collect the rows in a list, and gather once after "
                "that loop."
            )
        has_graph = rows.requires_grad and torch.is_grad_enabled()
        if loop.gradients.is_repeat(tensor, loop.batch) and not self._follows_whole_pass:
            rows = rows[:0]
        comm = self._comm.at("gather()")
        # Rows with a graph travel on the device.
        own = None if has_graph and not self._follows_whole_pass else rows.detach().cpu().clone()
        parts, lengths, graphs = zip(*comm.gather((own, len(rows), has_graph)), strict=True)
        if self._follows_whole_pass and self._are_copies(parts):
            return rows.clone()
        if not any(graphs):
            return torch.cat(parts).to(rows.device)
        loop.gradients.has_gathered = True
        # Every rank must take part in the backward pass.
        rows = rows if has_graph else rows.detach().requires_grad_()
        return gather_rows(rows, lengths, loop.prepared.strategy)

    @property
    def _follows_whole_pass(self) -> bool:
        """From the start of a whole evaluation pass to the next training batch or step."""
        return self._loop.evaluates_whole and self._loop.evaluated_at == self._loop.progress

    def _are_copies(self, parts: Sequence[torch.Tensor]) -> bool:
        """Whether these come from the evaluation, and not from the training before it."""
        call = tuple((frame.f_code, frame.f_lasti) for frame, _ in user_frames())
        first = parts[0]
        if not all(_are_close(first, part) for part in parts[1:]):
            self._uneven_calls.add(call)
        if call in self._uneven_calls:
            return False
        batches = self._loop.batches
        is_count = first.numel() == 1 and batches and first.item() * len(parts) == batches.total
        if is_count and self.why_not_join():
            raise mistake(
                f"Every rank gathers {first.item()}, which may count its part of the training data "
                "or come from the whole validation set. Gather a training count before the "
                "evaluation, or set shard_validation=True. The evaluation's needs no gather."
            )
        return True


def _are_close(first: torch.Tensor, other: torch.Tensor) -> bool:
    # Not equal: devices may round differently.
    tolerance = 1e-5 if first.is_floating_point() else 0
    return first.shape == other.shape and torch.allclose(first, other, tolerance, tolerance, True)

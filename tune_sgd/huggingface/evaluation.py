"""The evaluations of a transformers trial."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from accelerate.data_loader import DataLoaderStateMixin
from accelerate.state import GradientState
from accelerate.utils import concatenate, recursively_apply, send_to_device
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import Trainer

from tune_sgd.data.batches import compacted, first_tensor
from tune_sgd.huggingface import internals
from tune_sgd.huggingface.alone import BATCH_HOOKS, Alone
from tune_sgd.huggingface.loaders import WholeFeed
from tune_sgd.huggingface.settings import TransformersSettings
from tune_sgd.runners.framework.feeds import EvaluationFeed
from tune_sgd.runners.framework.fit import Fit
from tune_sgd.runners.framework.hooks import own_hooks
from tune_sgd.utils.wrapping import replaced, wrap


class _ClassLosses(TorchFunctionMode):
    """Records each mean class loss's divisor, since evaluation has no graph to read it from."""

    def __init__(self) -> None:
        self.divisors: list[float] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_class_loss = func in (functional.cross_entropy, functional.nll_loss)
        if is_class_loss and kwargs["reduction"] == "mean" and not args[1].is_floating_point():
            kept = args[1][args[1] != kwargs["ignore_index"]]
            weight = kwargs["weight"]
            self.divisors.append(float(len(kept) if weight is None else weight[kept].sum()))
        return func(*args, **kwargs)


class _Progress(DataLoaderStateMixin):
    """Stands in for accelerate's loader, to tell `batch_eval_metrics` which batch is the last."""

    def __init__(self) -> None:
        self.gradient_state = GradientState()


class Evaluation:
    """Gives the trainer's evaluation loop each global batch's loss and predictions, unpadded."""

    def __init__(self, fit: Fit[TransformersSettings], trainer: Any, alone: Alone) -> None:
        self._fit = fit
        self._alone = alone
        self._trainer = trainer
        self._feed: EvaluationFeed | None = None
        #: A batch's loss, from the step until the trainer gathers it.
        self._loss: torch.Tensor | None = None
        has_own_step = type(trainer).compute_loss is not Trainer.compute_loss
        self._has_own_loss = has_own_step or trainer.compute_loss_func is not None
        #: Whether only transformers' own code sees the batches, so that splitting them is exact.
        self._may_split = not (self._has_own_loss or own_hooks([trainer], BATCH_HOOKS))
        wrap(trainer, "evaluation_loop", self._loop)
        wrap(trainer, "prediction_step", self._step)
        wrap(trainer.accelerator, "gather_for_metrics", self._gather)

    def _loop(self, loop: Callable[..., Any], dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        trainer = self._trainer
        with self._fit.evaluating(), contextlib.ExitStack() as stack:
            if isinstance(dataloader, WholeFeed) and self._may_split:
                self._alone.end()
                stack.callback(setattr, trainer.callback_handler, "eval_dataloader", dataloader)
                dataloader = dataloader.split()
            if trainer.compute_metrics is not None:
                score = functools.partial(self._score, trainer.compute_metrics)
                stack.enter_context(replaced(trainer, "compute_metrics", score))
            if isinstance(dataloader, EvaluationFeed):
                self._feed = dataloader
                self._progress = _Progress()
                # Seq2SeqTrainer uses plain `gather`, which counts a short last batch as a full one.
                self._counts_full = trainer.gather_function == trainer.accelerator.gather
                trainer.gather_function = trainer.accelerator.gather_for_metrics
                self._progress.begin()
                stack.callback(self._progress.end)
                stack.callback(dataloader.loader.stop_subprocesses)
                stack.callback(setattr, self, "_feed", None)
            output = loop(dataloader, *args, **kwargs)
            is_result = kwargs.get("metric_key_prefix", "eval").startswith("eval")
            if is_result and trainer.args.eval_strategy != "no":
                self._fit.scored.keep()
            return output

    def _score(self, compute_metrics: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Every rank is given all predictions, even where the batches were split."""
        was_alone = bool(self._alone)
        self._alone.begin()
        try:
            with replaced(self._alone, "is_scoring", True):
                return compute_metrics(*args, **kwargs)
        finally:
            if not was_alone:
                self._alone.end()

    def _step(
        self, step: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kw: Any
    ) -> Any:
        fit = self._fit
        local = None if self._feed is None else self._feed.current
        if local is None:
            return step(model, inputs, *args, **kw)
        self._progress.end_of_dataloader = local.last
        is_whole = fit.comm.size == 1 or isinstance(self._feed, WholeFeed)
        fit.seed_alike("evaluation", *local.cursor.samples, 0 if is_whole else fit.comm.rank)
        if is_whole:
            self._loss, *rest = step(model, inputs, *args, **kw)
            return self._loss, *rest
        # Counted first, since the step may take the labels out of the batch.
        weight = fit.declared_weight(self._trainer, inputs)
        labels = internals.count_labels(self._trainer, inputs)
        seen = _ClassLosses()
        with seen if self._has_own_loss else contextlib.nullcontext():
            loss, *rest = step(model, inputs, *args, **kw)
        if loss is not None:
            if weight is None:
                weight = seen.divisors[0] if len(seen.divisors) == 1 else labels
            own = loss.item(), local.samples if weight is None else weight
            ranks = fit.comm.at("an evaluation").gather(own if local.samples else None)
            self._loss = loss.new_tensor(_mean([each for each in ranks if each is not None]))
        return self._loss, *rest

    def _gather(self, gather: Callable[..., Any], data: Any, *args: Any, **kwargs: Any) -> Any:
        """Replaces `gather_for_metrics`, which needs equally many rows on every rank."""
        fit = self._fit
        local = fit.batch if self._feed is None else self._feed.current
        if local is None:
            return gather(data, *args, **kwargs)
        if (loss := self._loss) is not None:
            self._loss = None
            full = self._feed is not None and self._counts_full and self._feed.loader.batch_size
            return loss.repeat(full or local.total)
        if fit.comm.size == 1 or self._alone:
            return data
        own = compacted(recursively_apply(torch.atleast_1d, data)) if local.samples else None
        parts = [part for part in fit.comm.at("an evaluation").gather(own) if part is not None]
        if first_tensor(parts) is None:
            return [*itertools.chain(*parts)] if isinstance(data, list) else parts
        return send_to_device(concatenate(parts), fit.comm.device)


def _mean(ranks: list[tuple[float, Any]]) -> float:
    """The global batch's loss, from each rank's loss and its weight, which may be "sum"."""
    if ranks[0][1] == "sum":
        return sum(loss for loss, _ in ranks)
    counted = [(loss, weight) for loss, weight in ranks if weight] or [(ranks[0][0], 1)]
    return float(sum(loss * weight for loss, weight in counted) / sum(w for _, w in counted))

"""How the default operator reads a batch, and gets a loss and an accuracy from it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from tune_sgd.errors import SettingsError
from tune_sgd.settings.checks import accepts

CLASS_LOSSES = (nn.CrossEntropyLoss, nn.NLLLoss)
_ELEMENTWISE_LOSSES = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss)
_TARGET_KEYS = ("labels", "label", "targets", "target")
_SEQUENCES = (list, tuple)
_IGNORED = -100


class Prediction(NamedTuple):
    """A batch's scores and targets, from which validation counts the right answers."""

    output: Any
    target: Any


def target_of(batch: Any) -> Any:
    if isinstance(batch, _SEQUENCES):
        return batch[-1] if len(batch) > 1 else None
    if isinstance(batch, Mapping):
        return next((batch[key] for key in _TARGET_KEYS if key in batch), None)
    return None


def forward(model: nn.Module, criterion: Any, given: bool, batch: Any) -> tuple[Any, Prediction]:
    """The batch's loss. `given` says whether the user chose `criterion`."""
    target = target_of(batch)
    if isinstance(batch, _SEQUENCES) and target is not None:
        output = model(*batch[:-1])
    elif isinstance(batch, Mapping):
        output = model(**{k: v for k, v in batch.items() if not (given and v is target)})
    else:
        found = type(batch).__name__
        if isinstance(batch, _SEQUENCES):
            found += f" of length {len(batch)}, with no target"
        raise SettingsError(
            f"The default operator cannot read a batch that is a {found}. Expected a tuple "
            "(inputs..., target) or a dict of the model's keywords. For anything else, override "
            "compute_loss(batch) in a TrainingOperator."
        )
    logits = _field(output, "logits")
    scores = output if logits is None else logits
    loss = None if given else _field(output, "loss")
    if loss is not None:
        # A model with its own loss may shift or mask token labels, so only one label a sample
        # can be scored.
        return loss, Prediction(scores, target if getattr(target, "ndim", None) == 1 else None)
    _check_pair(criterion, given, scores, target)
    return criterion(scores, target), Prediction(scores, target)


def predict(model: nn.Module, batch: Any, batch_with_target: Callable[[], Any]) -> Any:
    """The model's output for a batch that may lack its target."""
    if isinstance(batch, Mapping):
        output = model(**{key: value for key, value in batch.items() if key not in _TARGET_KEYS})
    elif isinstance(batch, _SEQUENCES):
        # The last is no target if the model cannot do without it.
        has_target = len(batch) > 1 and accepts(model.forward, len(batch) - 1)
        if has_target and accepts(model.forward, len(batch)):
            # It may be an optional input, such as a mask.
            whole = batch_with_target()
            has_target = not isinstance(whole, _SEQUENCES) or len(batch) >= len(whole)
        output = model(*(batch[:-1] if has_target else batch))
    else:
        output = model(batch)
    return output if (logits := _field(output, "logits")) is None else logits


class TargetCount(NamedTuple):
    """How a class loss counts the targets that it is a mean over."""

    weight: torch.Tensor | None = None
    ignore_index: int = _IGNORED
    #: A causal language model has no prediction for the first token.
    skips_first: bool = False
    #: False if only a stray -100 could make the count differ from that of the samples.
    expects_padding: bool = False

    def is_uneven_by_design(self, batch: Any) -> bool:
        chosen = self.weight is not None or self.ignore_index != _IGNORED or self.expects_padding
        return bool(chosen or target_of(batch).ndim > 1)

    def of(self, batch: Any) -> torch.Tensor | int:
        target = target_of(batch)[..., 1:] if self.skips_first else target_of(batch)
        if self.weight is None and target.is_cpu:
            return int(np.count_nonzero(target.numpy() != self.ignore_index))
        counted = target != self.ignore_index
        if self.weight is None:
            return counted.sum()  # type: ignore[no-any-return]
        weights: torch.Tensor = self.weight.to(target.device)[(target * counted).long()] * counted
        return weights.sum()


def target_count(criterion: Any, model: Any, batch: Any) -> TargetCount | None:
    """None if the loss is not known to be a mean over targets. `criterion` is None if not given."""
    if not _is_integer(target_of(batch)):
        return None
    if criterion is None:
        return _count_of_transformer(model) if isinstance(batch, Mapping) else None
    if any(getattr(type(criterion), "forward", None) is kind.forward for kind in CLASS_LOSSES):
        return TargetCount(criterion.weight, criterion.ignore_index)
    if getattr(criterion, "func", criterion) in (
        nn.functional.cross_entropy,
        nn.functional.nll_loss,
    ):
        options = getattr(criterion, "keywords", {})
        return TargetCount(options.get("weight"), options.get("ignore_index", _IGNORED))
    return None


def _count_of_transformer(model: Any) -> TargetCount | None:
    """For the loss that a Hugging Face model works out from its labels."""
    model = getattr(model, "_orig_mod", model)
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not hasattr(model, "can_generate") or "CTC" in type(model).__name__:
        return None
    is_causal = model.can_generate() and not model.config.is_encoder_decoder
    return TargetCount(
        skips_first=is_causal and "Masked" not in type(model).__name__, expects_padding=True
    )


def has_ignored_targets(batch: Any) -> bool:
    return bool((target_of(batch).long() == _IGNORED).any())


def count_correct(prediction: Prediction, criterion: Any) -> tuple[Any, Any] | None:
    """The right answers and all answers, or None if the targets are not classes."""
    scores, target = prediction
    if not _is_integer(target) or not isinstance(scores, torch.Tensor) or scores.ndim < 2:
        return None
    # Only torch's own losses say which of several dimensions holds the classes.
    if scores.ndim > 2 and not isinstance(criterion, CLASS_LOSSES):
        return None
    if scores.shape[1] < 2 or scores.shape[:1] + scores.shape[2:] != target.shape:
        return None
    counted = target != getattr(criterion, "ignore_index", _IGNORED)
    return ((scores.argmax(1) == target) & counted).sum(), counted.sum()


def _field(output: Any, name: str) -> Any:
    if isinstance(output, torch.Tensor):
        return None
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def _is_integer(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not (value.is_floating_point() or value.is_complex())


def _check_pair(criterion: Any, given: bool, output: Any, target: Any) -> None:
    if target is None:
        raise SettingsError(
            f"The dict batch has no target (under one of {_TARGET_KEYS}), and the model's output "
            "gave no loss. Add one of them, or override compute_loss(batch)."
        )
    if not given and _is_integer(target):
        raise SettingsError(
            "The targets are integers, but with no loss_creator the loss is MSE. Pass one, such "
            "as loss_creator=torch.nn.CrossEntropyLoss."
        )
    if isinstance(criterion, _ELEMENTWISE_LOSSES):
        shapes = [getattr(value, "shape", type(value).__name__) for value in (output, target)]
        if shapes[0] != shapes[1] or isinstance(shapes[0], str):
            raise SettingsError(
                f"{type(criterion).__name__} needs tensors of one shape, but the output is "
                f"{shapes[0]} and the target {shapes[1]}. Broadcasting would compare each sample "
                "with the others. Reshape one of them, or override compute_loss(batch)."
            )

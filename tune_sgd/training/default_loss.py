"""How the default operator reads a batch, and gets a loss and an accuracy from it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from tune_sgd.errors import SettingsError

CLASS_LOSSES = (nn.CrossEntropyLoss, nn.NLLLoss)
_ELEMENTWISE_LOSSES = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss)
_TARGET_KEYS = ("labels", "label", "targets", "target")
_SEQUENCES = (list, tuple)
_IGNORED = -100


class Prediction(NamedTuple):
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
            found += f" of length {len(batch)}"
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


def weighs_targets(criterion: Any, batch: Any) -> bool:
    """Whether `criterion` is a mean over class weights or counted targets, not over samples."""
    return type(criterion) in CLASS_LOSSES and _is_integer(target_of(batch))


def is_uneven_by_design(criterion: Any, batch: Any) -> bool:
    """For a criterion that weighs targets: whether more than a stray -100 makes them uneven."""
    chosen = criterion.weight is not None or criterion.ignore_index != _IGNORED
    return bool(chosen or target_of(batch).ndim > 1)


def has_ignored_targets(batch: Any) -> bool:
    return bool((target_of(batch).long() == _IGNORED).any())


def target_weight(criterion: Any, batch: Any) -> torch.Tensor | int:
    target = target_of(batch)
    if criterion.weight is None and target.is_cpu:
        return int(np.count_nonzero(target.numpy() != criterion.ignore_index))
    counted = target != criterion.ignore_index
    if criterion.weight is None:
        return counted.sum()  # type: ignore[no-any-return]
    return (criterion.weight[(target * counted).long()] * counted).sum()  # type: ignore[no-any-return]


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

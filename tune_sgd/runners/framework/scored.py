"""`ScoredWeights`: the weights of the last evaluation, which may have changed by the checkpoint."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from tune_sgd.checkpoint.weights import bare_name, state_of
from tune_sgd.runners.framework.pruning import without_masks

#: Frozen weights above this size are a backbone, which is not copied. Fewer may be an average.
_MOST_FROZEN_BYTES = 1 << 30


class ScoredWeights:
    """Make it from the model as its creator built it, which is the form that `best_model` loads."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._built = {
            bare_name(name) for name, _ in model.named_parameters(remove_duplicate=False)
        }
        self._kept: dict[str, torch.Tensor] = {}

    def __bool__(self) -> bool:
        return bool(self._kept)

    def keep(self) -> None:
        """Copies the model's weights, which have just been scored."""
        self.forget()
        tensors = self._tensors()
        frozen = {
            name
            for name, tensor in tensors.items()
            if isinstance(tensor, nn.Parameter) and not tensor.requires_grad
        }
        is_backbone = sum(tensors[name].nbytes for name in frozen) > _MOST_FROZEN_BYTES
        copies = {
            name: tensor.detach().to("cpu", copy=True)
            for name, tensor in tensors.items()
            if not (is_backbone and name in frozen)
        }
        self._kept = without_masks(copies, self._built)

    def forget(self) -> None:
        self._kept = {}

    def load(self, saved: Mapping[str, Any]) -> None:
        """Takes the scored weights of the checkpoint that the model has just loaded."""
        self.keep()
        for weights in saved.get("inference", ()):
            for name in self._kept.keys() & weights.keys():
                self._kept[name] = weights[name].clone()

    def in_place_of(self, weights: Mapping[str, Any]) -> dict[str, Any] | None:
        """The model's `weights` as they were scored. None if that is what they are."""
        scored = without_masks(weights, self._built)
        changed = self._differing(scored)
        return scored | changed if changed or scored.keys() != weights.keys() else None

    @contextmanager
    def in_model(self) -> Iterator[None]:
        """Inside it, the model has the scored weights."""
        tensors = {name: tensor.detach() for name, tensor in self._tensors().items()}
        scored = self._differing(tensors)
        names = [name for name in scored if scored[name].shape == tensors[name].shape]
        current = {name: tensors[name].to("cpu", copy=True) for name in names}
        for name in names:
            tensors[name].copy_(scored[name])
        try:
            yield
        finally:
            for name in names:
                tensors[name].copy_(current[name])

    def _differing(self, weights: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        return {
            name: kept
            for name, value in weights.items()
            if (kept := self._kept.get(bare_name(name))) is not None
            and not torch.equal(kept, value.cpu())
        }

    def _tensors(self) -> dict[str, torch.Tensor]:
        parameters = self._model.named_parameters(remove_duplicate=False)
        own = {bare_name(name): parameter for name, parameter in parameters}
        return {
            name: own.get(name, value)
            for name, value in state_of(self._model).items()
            if torch.is_tensor(value) and value.layout == torch.strided
        }

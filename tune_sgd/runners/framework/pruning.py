"""`torch.nn.utils.prune` replaces a parameter by the pair `<name>_orig` and `<name>_mask`."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import nn
from torch.nn.utils import prune

from tune_sgd.checkpoint.weights import bare_name, state_of


def without_masks(weights: Mapping[str, Any], wanted: Collection[str]) -> dict[str, Any]:
    """`weights` with each pair multiplied out, if its plain name is among the `wanted`."""
    merged = dict(weights)
    for name in _pruned(weights, wanted):
        original = merged.pop(f"{name}_orig")
        merged[name] = original * merged.pop(f"{name}_mask").to(original.dtype)
    return merged


def add_masks(model: nn.Module, weights: Mapping[str, Any]) -> None:
    """Gives the model the pairs that `weights` has, so that it can load them."""
    names = _pruned(weights, state_of(model))
    for prefix, module in model.named_modules() if names else ():
        for name, _ in list(module.named_parameters(recurse=False)):
            if bare_name(f"{prefix}.{name}").lstrip(".") in names:
                prune.identity(module, name)


def _pruned(weights: Mapping[str, Any], wanted: Collection[str]) -> list[str]:
    names = (key.removesuffix("_mask") for key in weights if key.endswith("_mask"))
    return [name for name in names if f"{name}_orig" in weights and bare_name(name) in wanted]

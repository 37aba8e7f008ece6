"""Telling the objects that have a `state_dict`, and finding those inside others."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer


def has_state(thing: Any) -> bool:
    # On the class, since a config library's object answers to any name.
    return all(callable(getattr(type(thing), n, None)) for n in ("state_dict", "load_state_dict"))


def reachable(roots: Sequence[Any], depth: int = 4) -> Iterator[Any]:
    """The objects with state among these and their attributes, such as a scheduler's own parts."""
    for root in roots:
        if isinstance(root, nn.Module):
            yield from root.modules()
        elif isinstance(root, list | tuple) and depth:
            yield from reachable(root, depth - 1)
        elif has_state(root):
            yield root
            # Not a scheduler's optimizer, which has a state of its own.
            parts = getattr(root, "__dict__", {}).values()
            inner = [
                p for p in parts if isinstance(root, Optimizer) or not isinstance(p, Optimizer)
            ]
            yield from reachable(inner, depth - 1) if depth else ()


def state_if_any(thing: Any) -> dict[Any, Any]:
    """The `state_dict()` of an object that the user has not asked us to save."""
    try:
        return dict(thing.state_dict())
    except Exception:  # It may need arguments, or not be set up yet.
        return {}


def twin_of(module: nn.Module, models: Sequence[nn.Module]) -> int | None:
    """The index of the first model that `module` could be a copy of."""
    alike = [index for index, model in enumerate(models) if type(model) is type(module)]
    return next((index for index in alike if _shapes(models[index]) == _shapes(module)), None)


def _shapes(module: nn.Module) -> dict[str, Any]:
    return {name: getattr(value, "shape", None) for name, value in state_if_any(module).items()}

"""Finding the user's own code among the methods that a framework calls."""

from collections.abc import Iterable
from typing import Any

from torch import nn

_FRAMEWORKS = ("lightning.", "pytorch_lightning.", "transformers.", "tune_sgd.")


def own_hooks(owners: Iterable[Any], names: Iterable[str]) -> list[Any]:
    """The methods of these names that no framework wrote."""
    found = (getattr(type(owner), name, None) for owner in owners for name in names)
    return [each for each in found if each and not each.__module__.startswith(_FRAMEWORKS)]


def own_code(owners: Iterable[Any], names: Iterable[str]) -> list[Any]:
    """`own_hooks`, and the classes whose methods those may call, as roots for `names_under`."""
    owners = list(owners)
    layers = [each for owner in owners if isinstance(owner, nn.Module) for each in owner.modules()]
    held = [each for owner in owners for each in vars(owner).values()]
    return [*own_hooks(owners, names), *{type(each) for each in (*owners, *layers, *held)}]

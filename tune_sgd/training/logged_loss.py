"""Giving the loop's loss variables the whole batch's value, as one process would have them."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from tune_sgd.training.user_code import user_frames


def variables_of(loss: torch.Tensor) -> list[torch.Tensor]:
    """The loss, then the caller's variables that it is a multiple of, as in `loss / steps`."""
    nodes: list[Any] = [loss.grad_fn]
    while type(nodes[-1]).__name__.startswith(("MulBackward", "DivBackward")):
        first, *others = (child for child, _ in nodes[-1].next_functions)
        is_product = type(nodes[-1]).__name__.startswith("Mul")
        inputs = [child for child in (first, *others) if child is not None]
        if len(inputs) > 1 or (first is None and not is_product):
            break
        nodes += inputs
    caller = next(user_frames(), None) if len(nodes) > 1 else None
    tensors = filter(torch.is_tensor, caller[0].f_locals.values()) if caller else ()
    return [loss, *(each for each in tensors if each.numel() == 1 and each.grad_fn in nodes[1:])]


def overwrite(
    variables: Sequence[torch.Tensor], ranks: Sequence[Sequence[float]], weights: Sequence[float]
) -> None:
    """`ranks` has each rank's values of its `variables`."""
    counted = [(weight, own) for weight, own in zip(weights, ranks, strict=True) if weight]
    first, total = counted[0][1], sum(weights)
    for place, variable in enumerate(variables[: min(map(len, ranks))]):
        # A total that each rank divides by a count of its own stays that rank's.
        if not place or all(
            math.isclose(own[place] * first[0], own[0] * first[place], rel_tol=1e-4)
            for _, own in counted
        ):
            # A mean of the ranks' values fits their type, so this cannot overflow.
            variable.data.fill_(sum(weight * own[place] for weight, own in counted) / total)

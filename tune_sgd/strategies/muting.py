"""A backward pass for a loss that counts for nothing, on a rank whose samples still matter.

Its rows reach the other ranks' losses through BatchNorm or `gather`, so its gradients must count.
"""

from collections.abc import Sequence
from typing import Any

import torch


def mute(loss: torch.Tensor) -> None:
    """Makes the loss's own gradient 0, even if it is a mean over nothing, which is NaN."""
    loss.register_hook(torch.zeros_like)
    seen = set()
    nodes: list[Any] = [loss.grad_fn]
    while nodes:
        node = nodes.pop()
        # A leaf's node outlives this graph.
        if node is not None and node not in seen and node.next_functions:
            seen.add(node)
            node.register_hook(_without_nan)
            nodes += (child for child, _ in node.next_functions)


def _without_nan(gradients: Sequence[torch.Tensor | None], _: Any) -> tuple[Any, ...]:
    return tuple(
        each if each is None or each.is_sparse else each.masked_fill(each.isnan(), 0)
        for each in gradients
    )

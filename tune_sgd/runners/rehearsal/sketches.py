"""A few numbers for each tensor, whose distances are about those between the tensors themselves."""

from collections.abc import Iterable

import numpy as np
import torch
from torch.nn import functional

from tune_sgd.utils import dtensors

#: A prime, so that it lines up with no layer's width.
_WIDTH = 61


def sketch(tensors: Iterable[torch.Tensor | None], rank: int) -> np.ndarray:
    """This rank's part of a fixed random projection. A tensor that all ranks hold is rank 0's."""
    parts = [np.zeros(0)]
    for tensor in tensors:
        is_own = tensor is not None and (not rank or dtensors.is_sharded(tensor))
        parts.append(_projected(tensor) if tensor is not None and is_own else np.zeros(_WIDTH))
    return np.concatenate(parts)


def _projected(tensor: torch.Tensor) -> np.ndarray:
    values = dtensors.local(tensor).to_dense()
    values = (values.real + values.imag if values.is_complex() else values).flatten().float()
    start = dtensors.offset_of(tensor)
    values = functional.pad(values, (start % _WIDTH, -(start + len(values)) % _WIDTH))
    rows = values.view(-1, _WIDTH)
    # The same stream for every tensor, so that a shard finds the signs of its own rows.
    signs = np.random.default_rng(0).random(start // _WIDTH + len(rows))[start // _WIDTH :] < 0.5
    factors = torch.from_numpy(np.where(signs, -1, 1)).to(rows)
    with torch.autocast(rows.device.type, enabled=False):
        return (factors @ rows).double().cpu().numpy()

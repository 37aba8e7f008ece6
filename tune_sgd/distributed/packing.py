"""Tensors laid end to end in a buffer, so that one collective moves them all."""

import itertools
from collections.abc import Sequence

import torch


class Packing:
    """Where each of some tensors lies in a buffer. It keeps no reference to the tensors."""

    def __init__(self, tensors: Sequence[torch.Tensor], dtype: torch.dtype) -> None:
        self.dtype = dtype
        *self._offsets, self.length = itertools.accumulate((t.numel() for t in tensors), initial=0)
        # Fused optimizers take a gradient to be in its parameter's memory order.
        self._forms = [(t.shape, torch.empty_like(t, device="meta").stride()) for t in tensors]

    def views(self, buffer: torch.Tensor) -> list[torch.Tensor]:
        """A view into the flat `buffer` for each tensor, with that tensor's shape and strides."""
        start = buffer.storage_offset()
        return [
            buffer.as_strided(shape, strides, start + offset)
            for (shape, strides), offset in zip(self._forms, self._offsets, strict=True)
        ]


class Packed:
    """A flat buffer, and the views that a `Packing` lays over it. The buffer may be longer."""

    def __init__(self, packing: Packing, flat: torch.Tensor) -> None:
        self.packing = packing
        self.flat = flat
        self.parts = packing.views(flat)

"""Keeping the models' buffers alike on all ranks. Rank 0's are the ones that count."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from tune_sgd.sync.group import Group


class Buffers:
    def __init__(self, models: Sequence[nn.Module]) -> None:
        modules = list(nn.ModuleList(models).modules())
        self.has_batch_norm = any(isinstance(module, _BatchNorm) for module in modules)
        # By owner and name, because a module may replace a buffer instead of changing it.
        self._all = [
            (module, name)
            for module in modules
            for name, _ in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
        ]
        # Running statistics do not affect a training step, so they can wait for the call's end.
        self._read_in_training = [e for e in self._all if not isinstance(e[0], _NormBase)]

    def copy(self) -> list[torch.Tensor]:
        return [buffer.clone() for buffer in _tensors(self._all)]

    def restore(self, copies: Sequence[torch.Tensor]) -> None:
        if copies:
            for buffer, saved in zip(_tensors(self._all), copies, strict=True):
                buffer.detach().copy_(saved)

    def share_after_step(self, group: Group) -> None:
        if self._read_in_training:
            group.broadcast(_tensors(self._read_in_training))

    def share(self, group: Group) -> None:
        group.broadcast(_tensors(self._all))


def _tensors(entries: Sequence[tuple[nn.Module, str]]) -> list[torch.Tensor]:
    return [getattr(module, name) for module, name in entries]

"""Giving every rank the same models, and keeping their buffers alike. Rank 0's values count."""

import itertools
import zlib
from collections.abc import Sequence

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from tune_sgd.distributed.communicator import Communicator
from tune_sgd.errors import SettingsError


def replicate(models: Sequence[nn.Module], comm: Communicator) -> None:
    """Collective. Moves the models to this rank's device, and gives them rank 0's weights."""
    for model in models:
        model.to(comm.device)
    named = [pair for m in models for pair in (*m.named_parameters(), *m.named_buffers())]
    layout = [
        f"{name} {tuple(tensor.shape)} {tensor.dtype}{'' if tensor.requires_grad else ' frozen'}"
        for name, tensor in named
    ]
    if len(set(comm.gather(zlib.crc32(repr(layout).encode())))) > 1:
        first, *others = comm.gather(layout)
        rank, other = next((rank, o) for rank, o in enumerate(others, 1) if o != first)
        pairs = itertools.zip_longest(first, other, fillvalue="nothing")
        ours, theirs = next(pair for pair in pairs if pair[0] != pair[1])
        raise SettingsError(
            f"The ranks built different models: rank 0 has {ours} where rank {rank} has {theirs}. "
            "model_creator must depend only on the config and the global random generators."
        )
    comm.broadcast([tensor for _, tensor in named])


class Buffers:
    def __init__(self, models: Sequence[nn.Module]) -> None:
        modules = list(nn.ModuleList(models).modules())
        self.has_batch_norm = any(isinstance(module, _BatchNorm) for module in modules)
        # By owner and name, because a module may replace a buffer instead of changing it.
        named = ((m, name) for m in modules for name, _ in m.named_buffers(recurse=False))
        self._all = [(m, name) for m, name in named if name not in m._non_persistent_buffers_set]
        # Running statistics do not affect a training step, so they can wait for the call's end.
        self._read_in_training = [e for e in self._all if not isinstance(e[0], _NormBase)]

    def copy(self) -> list[torch.Tensor]:
        return [buffer.clone() for buffer in _tensors(self._all)]

    def restore(self, copies: Sequence[torch.Tensor]) -> None:
        if copies:
            for buffer, saved in zip(_tensors(self._all), copies, strict=True):
                buffer.detach().copy_(saved)

    def share_after_step(self, comm: Communicator) -> None:
        if self._read_in_training:
            comm.broadcast(_tensors(self._read_in_training))

    def share(self, comm: Communicator) -> None:
        comm.broadcast(_tensors(self._all))


def _tensors(entries: Sequence[tuple[nn.Module, str]]) -> list[torch.Tensor]:
    return [getattr(module, name) for module, name in entries]

"""Giving every rank the same models, and keeping their buffers alike. Rank 0's values win."""

import itertools
import re
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from tune_sgd.checkpoint.weights import bare_name
from tune_sgd.distributed.communicator import Communicator
from tune_sgd.errors import SettingsError
from tune_sgd.strategies.max_norm import BoundedTables

#: Each buffer's owner and its name there, under a name such as "0:encoder.scale".
Entries = dict[str, tuple[nn.Module, str]]
Copies = list[tuple[nn.Module, str, torch.Tensor | None]]


def replicate(
    models: Sequence[nn.Module], comm: Communicator, alike: Collection[torch.Tensor] = frozenset()
) -> None:
    """Collective. Moves the models to this rank's device, and gives them rank 0's weights.

    The tensors in `alike` are known to be equal on all ranks, and are not sent.
    """
    for model in models:
        model.to(comm.device)
    check_same_layout(models, comm)
    comm.broadcast([tensor for _, tensor in _named(models) if tensor not in alike])


def check_same_layout(models: Sequence[nn.Module], comm: Communicator) -> None:
    """Collective. Raises unless all ranks' tensors have the same names, shapes and dtypes."""
    layout = [
        f"{name} {tuple(tensor.shape)} {tensor.dtype}{'' if tensor.requires_grad else ' frozen'}"
        for name, tensor in _named(models)
    ]
    if _ranks_differ(layout, comm):
        first, *others = comm.gather(layout)
        rank, other = next((rank, o) for rank, o in enumerate(others, 1) if o != first)
        pairs = itertools.zip_longest(first, other, fillvalue="nothing")
        ours, theirs = next(pair for pair in pairs if pair[0] != pair[1])
        raise SettingsError(
            f"The ranks built different models: rank 0 has {ours} where rank {rank} has {theirs}. "
            "A model must depend only on the config and the global random generators."
        )


def _ranks_differ(layout: object, comm: Communicator) -> bool:
    return len(set(comm.gather(zlib.crc32(repr(layout).encode())))) > 1


def _named(models: Sequence[nn.Module]) -> list[tuple[str, torch.Tensor]]:
    return [pair for m in models for pair in (*m.named_parameters(), *m.named_buffers())]


def has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(module, _BatchNorm) for module in model.modules())


class Buffers:
    """Tracks the models' persistent buffers, which a module may replace, resize or add to."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        self.has_batch_norm = any(map(has_batch_norm, models))
        #: Like buffers, these change in a forward pass.
        self.tables = BoundedTables(models)
        self._owners = {str(index): model for index, model in enumerate(models)}
        self.watch(None)

    def watch(self, criterion: Any) -> None:
        """Adds the criterion's buffers, and records all shapes as the baseline for `changed`."""
        if isinstance(criterion, nn.Module):
            self._owners["criterion"] = criterion
        self.refresh()
        self._built = _layout(self._all)

    def refresh(self) -> None:
        self._modules = {
            f"{owner}:{bare_name(prefix + '.').lstrip('.')}": module
            for owner, model in self._owners.items()
            for prefix, module in model.named_modules()
        }
        self._all = {
            prefix + name: (module, name)
            for prefix, module in self._modules.items()
            for name in module._buffers
            if name not in module._non_persistent_buffers_set
        }
        # Running statistics do not affect a training step, so they can wait for the call's end.
        self._read_in_training = {
            k: e for k, e in self._all.items() if not isinstance(e[0], _NormBase)
        }

    def changed(self) -> list[str]:
        """The buffers whose shapes or types are no longer those that were built."""
        self.refresh()
        return [key for key, form in _layout(self._all).items() if form != self._built.get(key)]

    def entries(self, read_in_training: bool = False) -> Entries:
        """All buffers, or only those that training reads, which are shared after each step."""
        return self._read_in_training if read_in_training else self._all

    def copy(self) -> Copies:
        tensors = ((module, name, module._buffers[name]) for module, name in self._all.values())
        return [
            (m, name, None if tensor is None else tensor.clone()) for m, name, tensor in tensors
        ]

    def restore(self, copies: Copies) -> None:
        for module, name, saved in copies:
            now = module._buffers[name]
            if now is not None and saved is not None and now.shape == saved.shape:
                now.detach().copy_(saved)
            else:
                module._buffers[name] = saved

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Restores the buffers' values after the block."""
        copies = self.copy()
        try:
            yield
        finally:
            self.restore(copies)

    def share_after_step(self, comm: Communicator) -> None:
        if self._read_in_training and comm.size > 1:
            self._share(self._read_in_training, comm)

    def share_known(self, comm: Communicator) -> None:
        """As `share`, but faster: it does not search the modules for new buffers."""
        self.tables.share(comm)
        if self._all:
            self._share(self._all, comm)

    def share(self, comm: Communicator) -> None:
        """Collective. Gives every rank the buffers of rank 0."""
        if comm.size > 1:
            self.tables.share(comm)
            self.refresh()
            self._share(self._all, comm)
            self.refresh()

    def _share(self, entries: Entries, comm: Communicator) -> None:
        layout = _layout(entries)
        if _ranks_differ(layout, comm):
            entries = self._take_layout(comm.gather(layout)[0], entries, comm.device)
        tensors = (module._buffers[name] for module, name in entries.values())
        comm.broadcast([tensor for tensor in tensors if tensor is not None])

    def _take_layout(self, wanted: dict[str, Any], own: Entries, device: torch.device) -> Entries:
        """Adds, drops and resizes buffers to match rank 0's layout. The caller sends the values."""
        for key in own.keys() - wanted.keys():
            delattr(*own[key])
        layout = _layout({key: own[key] for key in own if key in wanted})
        entries = {}
        for key, form in wanted.items():
            name = re.split("[:.]", key)[-1]
            entries[key] = self._modules[key.removesuffix(name)], name
            if form != layout.get(key, ()):
                empty = form and torch.empty(form[0], dtype=form[1], device=device)
                entries[key][0].register_buffer(name, empty)
        return entries


def _layout(entries: Entries) -> dict[str, Any]:
    tensors = {key: module._buffers[name] for key, (module, name) in entries.items()}
    return {key: None if t is None else (tuple(t.shape), t.dtype) for key, t in tensors.items()}

"""`virtual_workers`: one replica runs several ranks in turn, each with buffers of its own."""

import torch

from tune_sgd.strategies.replication import Buffers, Entries

_Tensors = dict[str, torch.Tensor | None]


class VirtualRanks:
    """The first of this replica's ranks uses the models' own buffers. The others have copies."""

    def __init__(self, own: range, size: int, buffers: Buffers) -> None:
        self.own = own
        self.size = size
        #: The rank whose turn it is. None between turns.
        self.current: int | None = None
        self._buffers = buffers
        self._entries: Entries = {}
        self._installed = own[0]
        self._held: dict[int, _Tensors] = {}

    def begin_call(self) -> None:
        """Gives each virtual rank a copy of rank 0's buffers, as real ranks start a call with."""
        self._entries = self._buffers.entries()
        self._held = {rank: _copies(self._entries) for rank in self.own[1:]}

    def begin_step(self) -> None:
        """Copies the buffers again, apart from running statistics, as real ranks do each step."""
        if entries := self._buffers.entries(read_in_training=True):
            for rank in self.own[1:]:
                self._held[rank] |= _copies(entries)

    def switch_to(self, rank: int | None) -> None:
        self.current = rank
        wanted = self.own[0] if rank is None else rank
        if wanted == self._installed:
            return
        arriving = self._held.pop(wanted)
        leaving = {}
        for key, (module, name) in self._entries.items():
            leaving[key] = module._buffers[name]
            module._buffers[name] = arriving[key]
        self._held[self._installed] = leaving
        self._installed = wanted

    def end_call(self) -> None:
        self.switch_to(None)
        self._held = {}


def _copies(entries: Entries) -> _Tensors:
    """Clones the buffers. One that two modules share stays one tensor."""
    tensors = {key: module._buffers[name] for key, (module, name) in entries.items()}
    clones = {tensor: tensor.detach().clone() for tensor in tensors.values() if tensor is not None}
    return {key: None if tensor is None else clones[tensor] for key, tensor in tensors.items()}

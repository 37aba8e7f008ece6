"""`virtual_workers`: one replica runs several ranks in turn, each with buffers of its own."""

from typing import Any, NoReturn

import torch

from tune_sgd.errors import SettingsError
from tune_sgd.strategies.replication import Buffers, Entries

_Tensors = dict[str, torch.Tensor | None]


class VirtualRanks:
    """The first of this replica's ranks uses the models' own buffers. The others have copies."""

    def __init__(self, own: range, size: int, buffers: Buffers) -> None:
        self.own, self.size = own, size
        #: The rank whose turn it is. None between turns.
        self.current: int | None = None
        self._buffers = buffers
        self._entries: Entries = {}
        self._installed = own[0]
        self._held: dict[int, _Tensors] = {}

    def begin_call(self) -> None:
        """Real ranks would all start a call with rank 0's buffers."""
        self._entries = self._buffers.entries()
        self._held = {rank: _copies(self._entries) for rank in self.own[1:]}

    def begin_step(self) -> None:
        """And they would start each step with its buffers, apart from running statistics."""
        if entries := self._buffers.entries(read_in_training=True):
            for rank in self.own[1:]:
                self._held[rank] |= _copies(entries)

    def switch_to(self, rank: int | None) -> None:
        self.current, wanted = rank, self.own[0] if rank is None else rank
        if wanted == self._installed:
            return
        arriving, leaving = self._held.pop(wanted), {}
        for key, (module, name) in self._entries.items():
            leaving[key], module._buffers[name] = module._buffers[name], arriving[key]
        self._held[self._installed], self._installed = leaving, wanted

    def end_call(self) -> None:
        self.switch_to(None)
        self._held = {}


class VirtualBatch:
    """What `train_batch` gets in place of a batch. It can only be passed on to the default."""

    def __init__(self, turns: list[tuple[int, Any, float]]) -> None:
        #: Each virtual rank, its `Step`, and its fraction of this replica's loss.
        self.turns = turns

    def refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise own_step_error()

    __iter__ = __len__ = __getitem__ = __getattr__ = refuse

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise own_step_error()


def own_step_error() -> SettingsError:
    return SettingsError(
        "virtual_workers runs several ranks' parts of a batch before one update, so the operator "
        "cannot make its own step or read the batch in train_batch or train_epoch. Move that work "
        "to compute_loss and pass the batch on to the default, or leave out virtual_workers."
    )


def _copies(entries: Entries) -> _Tensors:
    """A buffer that two modules share stays one tensor."""
    tensors = {key: module._buffers[name] for key, (module, name) in entries.items()}
    clones = {tensor: tensor.detach().clone() for tensor in tensors.values() if tensor is not None}
    return {key: None if tensor is None else clones[tensor] for key, tensor in tensors.items()}

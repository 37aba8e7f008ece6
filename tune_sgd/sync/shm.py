"""backend="shm": the collectives of training through shared memory, with gloo for the rest."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
import torch.distributed as dist

from tune_sgd.sync import pipes, segment
from tune_sgd.sync.group import Group, Shards, pack, unpack, weigh, weigh_parts

#: Larger tensors pass through in pieces, so the segment's size does not depend on the model.
_SLOT_BYTES = 1 << 20
_MOST_BYTES = 16 << 20
_GATHER, _BROADCAST, _SUM, _SCATTER, _PUBLISH = range(5)


class SharedMemoryGroup(Group):
    """Each rank writes to a slot of its own, meets the others, then reads theirs.

    There are two sets of slots, used in turn. A rank that runs ahead writes to the other set, and
    cannot come back to this one before a meeting that its peers reach only once they have read.
    """

    small_bytes = pipes.MOST_BYTES

    def __init__(self, gloo: Group, timeout_s: float) -> None:
        """Collective. Raises `segment.UnavailableError`."""
        super().__init__(gloo.rank, gloo.size, gloo.device, "shm")
        self.round_bytes = self._slot_bytes = min(
            _SLOT_BYTES, _MOST_BYTES // (2 * self.size) // 64 * 64
        )
        block, self._pipes = segment.connect(gloo, 2 * self.size * self._slot_bytes, timeout_s)
        memory = torch.frombuffer(block, dtype=torch.uint8).view(2, self.size, -1)
        # Making a view takes longer than adding a small gradient.
        self._views = functools.lru_cache(256)(functools.partial(_views, memory))
        self._turn = 0

    def weighted_sum(self, flat: torch.Tensor, share: float) -> dist.Work | None:
        if flat.is_sparse:
            return super().weighted_sum(flat, share)
        for piece in self._pieces(flat):
            slots = self._next_slots(piece.dtype, piece.numel())
            weigh(piece, share, out=slots[self.rank])
            self._add_up(slots, piece)
        return None

    def sum_parts(self, parts: Sequence[torch.Tensor], share: float, out: torch.Tensor) -> None:
        if out.nbytes > self._slot_bytes:
            return super().sum_parts(parts, share, out)
        slots = self._next_slots(out.dtype, out.numel())
        weigh_parts(parts, share, slots[self.rank])
        self._add_up(slots, out)

    def reduce_scatter(self, shards: Shards, share: float, out: torch.Tensor) -> None:
        rows = self._next_slots(out.dtype, out.numel(), self.size)
        for rank, shard in enumerate(shards):
            filled = pack(shard, out if rank == self.rank else rows[self.rank * self.size + rank])
            weigh(filled, share, out=filled)
        self._meet(_SCATTER, out.nbytes)
        for rank in range(self.size):
            if rank != self.rank:
                out.add_(rows[rank * self.size + self.rank])

    def all_gather(self, shards: Shards, width: int) -> None:
        slots = self._next_slots(shards[0][0].dtype, width)
        pack(shards[self.rank], slots[self.rank])
        self._meet(_PUBLISH, width)
        for rank, shard in enumerate(shards):
            if rank != self.rank:
                unpack(slots[rank], shard)

    def close(self) -> None:
        self._pipes.close()

    def _gather_small(self, payload: bytes) -> list[bytes]:
        return self._pipes.meet(_GATHER, payload)

    def _broadcast_flat(self, flat: torch.Tensor) -> None:
        for piece in self._pieces(flat):
            slot = self._next_slots(piece.dtype, piece.numel())[0]
            if self.rank == 0:
                slot.copy_(piece)
            self._meet(_BROADCAST, piece.nbytes)
            if self.rank:
                piece.copy_(slot)

    def _add_up(self, slots: Sequence[torch.Tensor], out: torch.Tensor) -> None:
        self._meet(_SUM, out.nbytes)
        if self.size == 2:
            torch.add(*slots, out=out)
            return
        # Each rank adds up one part, in the order of the ranks, and all copy the whole.
        total, *others = (slot.tensor_split(self.size)[self.rank] for slot in slots)
        for other in others:
            total.add_(other)
        self._meet(_SUM, out.nbytes)
        out.copy_(slots[0])

    def _pieces(self, flat: torch.Tensor) -> Sequence[torch.Tensor]:
        fits = flat.nbytes <= self._slot_bytes
        return (flat,) if fits else flat.split(self._slot_bytes // flat.itemsize)

    def _next_slots(self, dtype: torch.dtype, length: int, rows: int = 1) -> Sequence[torch.Tensor]:
        self._turn ^= 1
        return self._views(self._turn, dtype, length, rows)

    def _meet(self, operation: int, size: int) -> None:
        self._pipes.meet(size << 3 | operation)


def _views(
    memory: torch.Tensor, turn: int, dtype: torch.dtype, length: int, rows: int
) -> Sequence[torch.Tensor]:
    """For each rank in order, `rows` tensors of this length in its slot."""
    # Outside inference mode, or a view made during validation could not be written in training.
    with torch.inference_mode(False):
        slots = memory[turn].view(dtype)
        return [row for slot in slots for row in slot[: rows * length].view(rows, length)]

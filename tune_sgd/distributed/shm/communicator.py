"""backend="shm": the collectives of training through shared memory, with gloo for the rest."""

import functools
import weakref
from collections.abc import Sequence

import torch
import torch.distributed as dist

from tune_sgd.distributed.communicator import Communicator, Tensors, weigh, weigh_parts
from tune_sgd.distributed.packing import Packed, Packing
from tune_sgd.distributed.shm import pipes, segment

#: Larger tensors pass through in pieces, so the segment's size does not depend on the model.
_SLOT_BYTES = 1 << 20
_MOST_BYTES = 16 << 20
_GATHER, _BROADCAST, _SUM, _SCATTER, _PUBLISH, _ANSWER = range(6)


class SharedMemoryCommunicator(Communicator):
    """Each rank writes to a slot of its own, waits at a barrier, then reads the others' slots.

    There are two sets of slots, used in turn. A rank that runs ahead writes to the other set, and
    cannot come back to this one before a barrier that its peers reach only once they have read.
    """

    small_bytes = pipes.MOST_BYTES

    def __init__(self, gloo: Communicator, timeout_s: float) -> None:
        """Collective. Raises `segment.UnavailableError`."""
        super().__init__(gloo.rank, gloo.size, gloo.device, "shm")
        self._slot_bytes = min(_SLOT_BYTES, _MOST_BYTES // (2 * self.size) // 64 * 64)
        self.round_bytes = self._slot_bytes
        block, self._pipes = segment.connect(gloo, 2 * self.size * self._slot_bytes, timeout_s)
        self._memory = torch.frombuffer(block, dtype=torch.uint8).view(2, self.size, -1)
        # Cached, because making a view takes longer than adding a small gradient.
        self._views = functools.lru_cache(256)(functools.partial(_views, self._memory))
        #: Weak, since a warm pool outlives each trial's packings.
        self._placed: weakref.WeakKeyDictionary[Packing, dict[tuple[int, ...], Tensors]] = (
            weakref.WeakKeyDictionary()
        )
        self._peers = [rank for rank in range(self.size) if rank != self.rank]
        self._turn = 0
        #: If the last use of the slots was a `reduce_scatter`, its packings.
        self._scattered: Sequence[Packing] | None = None

    def weighted_sum(self, flat: torch.Tensor, share: float) -> dist.Work | None:
        if flat.is_sparse:
            return super().weighted_sum(flat, share)
        for piece in self._pieces(flat):
            slots = self._next_slots(piece.dtype, piece.numel())
            weigh(piece, share, out=slots[self.rank])
            self._add_up(slots, piece)
        return None

    def sum_parts(self, parts: Tensors, share: float, spare: Packed) -> Tensors:
        packing = spare.packing
        if spare.flat.nbytes > self._slot_bytes:
            return super().sum_parts(parts, share, spare)
        slots = self._next_slots(packing.dtype, packing.length)
        own = self._places(self._turn, self.rank, packing)
        weigh_parts(parts, share, own)
        if self.size > 2:
            self._add_up(slots, spare.flat)
            return spare.parts
        self._barrier(_SUM, spare.flat.nbytes)
        theirs = self._places(self._turn, 1 - self.rank, packing)
        # The sums overwrite the parts, which are in the CPU's cache already.
        for first, second, part in zip(own, theirs, parts, strict=True):
            torch.add(first, second, out=part)
        return parts

    def reduce_scatter(
        self, shards: Sequence[Tensors], packings: Sequence[Packing], share: float, out: Packed
    ) -> None:
        turn = self._next_turn()
        rank = self.rank
        width = packings[0].length
        self._scattered = packings
        for peer in self._peers:
            weigh_parts(shards[peer], share, self._places(turn, rank, packings[peer], peer * width))
        self._barrier(_SCATTER, width)
        # This rank's own values are weighed as they are added, which spares a pass over them.
        sums = shards[rank]
        for peer in self._peers:
            theirs = self._places(turn, peer, packings[rank], rank * width)
            for received, own, total in zip(theirs, sums, out.parts, strict=True):
                if share:
                    torch.add(received, own, alpha=share, out=total)
                else:
                    total.copy_(received)
            sums = out.parts
            share = 1

    def all_gather(self, shards: Sequence[Tensors], packings: Sequence[Packing]) -> None:
        if self.size == 2 and packings is self._scattered:
            self._answer_scatter(shards, packings)
            return
        turn = self._next_turn()
        _copy(shards[self.rank], self._places(turn, self.rank, packings[self.rank]))
        self._barrier(_PUBLISH, packings[0].length)
        for peer in self._peers:
            _copy(self._places(turn, peer, packings[peer]), shards[peer])

    def close(self) -> None:
        self.is_closed = True
        self._pipes.close()

    def _gather_small(self, payload: bytes) -> list[bytes]:
        return self._pipes.barrier(_GATHER, payload)

    def _broadcast_flat(self, flat: torch.Tensor) -> None:
        for piece in self._pieces(flat):
            slot = self._next_slots(piece.dtype, piece.numel())[0]
            if self.rank == 0:
                slot.copy_(piece)
            self._barrier(_BROADCAST, piece.nbytes)
            if self.rank:
                piece.copy_(slot)

    def _answer_scatter(self, shards: Sequence[Tensors], packings: Sequence[Packing]) -> None:
        """`all_gather` for two ranks, straight after a `reduce_scatter` of the same shards.

        Each rank writes over what it has just read, so a step touches half the memory. It then
        reads only its own slot, which leaves this same set of slots free for the next call.
        """
        rank = self.rank
        peer = 1 - rank
        width = packings[0].length
        _copy(shards[rank], self._places(self._turn, peer, packings[rank], rank * width))
        self._barrier(_ANSWER, width)
        _copy(self._places(self._turn, rank, packings[peer], peer * width), shards[peer])
        self._next_turn()

    def _add_up(self, slots: Sequence[torch.Tensor], out: torch.Tensor) -> None:
        self._barrier(_SUM, out.nbytes)
        if self.size == 2:
            torch.add(*slots, out=out)
            return
        # Each rank adds up one part, in the order of the ranks, and all copy the whole.
        total, *others = (slot.tensor_split(self.size)[self.rank] for slot in slots)
        for other in others:
            total.add_(other)
        self._barrier(_SUM, out.nbytes)
        out.copy_(slots[0])

    def _pieces(self, flat: torch.Tensor) -> Sequence[torch.Tensor]:
        fits = flat.nbytes <= self._slot_bytes
        return (flat,) if fits else flat.split(self._slot_bytes // flat.itemsize)

    def _places(self, turn: int, rank: int, packing: Packing, start: int = 0) -> Tensors:
        """Where the packing's tensors lie in a rank's slot."""
        known = self._placed.setdefault(packing, {})
        key = turn, rank, start
        if key not in known:
            known[key] = _packed_views(self._memory, turn, rank, packing, start)
        return known[key]

    def _next_slots(self, dtype: torch.dtype, length: int) -> Tensors:
        return self._views(self._next_turn(), dtype, length)

    def _next_turn(self) -> int:
        self._turn ^= 1
        self._scattered = None
        return self._turn

    def _barrier(self, operation: int, size: int) -> None:
        self._pipes.barrier(size << 3 | operation)


# Views are made outside inference mode, or one from validation could not be written in training.
@torch.inference_mode(False)
def _views(memory: torch.Tensor, turn: int, dtype: torch.dtype, length: int) -> Tensors:
    """The start of each rank's slot."""
    return [slot[:length] for slot in memory[turn].view(dtype)]


@torch.inference_mode(False)
def _packed_views(
    memory: torch.Tensor, turn: int, rank: int, packing: Packing, start: int
) -> Tensors:
    return packing.views(memory[turn, rank].view(packing.dtype)[start:])


def _copy(parts: Tensors, places: Tensors) -> None:
    for part, place in zip(parts, places, strict=True):
        place.copy_(part)

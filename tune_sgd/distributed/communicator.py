"""The collectives that training needs, on a torch.distributed group."""

import pickle
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from tune_sgd.distributed.packing import Packed, Packing

Tensors = Sequence[torch.Tensor]

# The newer names arrived in torch 2.13, which deprecates the older ones.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Communicator:
    """One rank's view of the replicas. Every rank must make the same calls in the same order.

    In a weighted sum each rank passes its `share`, the factor that its values count with.
    """

    #: Pickles up to this size take one round trip instead of two.
    small_bytes = 1022
    #: The most bytes that one `reduce_scatter` or `all_gather` may move. None for no limit.
    round_bytes: int | None = None
    is_closed = False

    def __init__(self, rank: int, size: int, device: torch.device, backend: str) -> None:
        self.rank = rank
        self.size = size
        self.device = device
        self.backend = backend
        #: The gloo group for Python values, if that is not the default group.
        self.control: dist.ProcessGroup | None = None

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, on every rank."""
        if self.size == 1:
            return [value]
        payload = pickle.dumps(value)
        payloads = self._gather_small(payload if len(payload) <= self.small_bytes else b"")
        if all(payloads):
            return [pickle.loads(payload) for payload in payloads]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self.control)
        return values

    def gather_on_first(self, value: Any) -> list[Any] | None:
        """Every rank's `value` on rank 0, and None on the others."""
        values: list[Any] | None = [None] * self.size if self.rank == 0 else None
        dist.gather_object(value, values, dst=0, group=self.control)
        return values

    def scatter(self, values: Sequence[Any] | None) -> Any:
        """This rank's item of rank 0's `values`."""
        own: list[Any] = list(values or [None])[:1]
        if self.size > 1:
            others = None if values is None else [None, *values[1:]]
            received = [None]
            dist.scatter_object_list(received, others, src=0, group=self.control)
            own = own if self.rank == 0 else received
        return own[0]

    def idle(self) -> None:
        """Says that this rank has stopped running the model. Under FSDP it waits for the rest."""

    def broadcast(self, tensors: Sequence[torch.Tensor]) -> None:
        """Gives every rank the values that rank 0 has."""
        if self.size == 1:
            return
        for batch in batches_of_one_kind(tensors):
            if len(batch) == 1 and batch[0].is_contiguous():
                self._broadcast_flat(batch[0].detach().view(-1))
                continue
            flat = torch.cat([tensor.detach().reshape(-1) for tensor in batch])
            self._broadcast_flat(flat)
            if self.rank:
                parts = flat.split([tensor.numel() for tensor in batch])
                for tensor, values in zip(batch, parts, strict=True):
                    tensor.detach().copy_(values.view(tensor.shape))

    def weighted_sum(self, flat: torch.Tensor, share: float) -> dist.Work | None:
        """Replaces `flat` by its weighted sum over the ranks. Returns any work to wait for."""
        weigh(flat, share, out=flat)
        # The group's own method, as DDP calls it: the checks of dist.all_reduce show in a step.
        world: Any = dist.group.WORLD
        return world.allreduce([_as_real(flat)])  # type: ignore[no-any-return]

    def total(self, own: torch.Tensor, share: float = 1) -> torch.Tensor:
        """The weighted sum as a new tensor. It stays on the device, so the host need not wait."""
        flat = own.flatten().clone()
        if work := self.weighted_sum(flat, share):
            work.wait()
        return flat.view(own.shape)

    def sum_parts(self, parts: Tensors, share: float, spare: Packed) -> Tensors:
        """The weighted sum of each part, written over either `parts` or `spare.parts`."""
        weigh_parts(parts, share, spare.parts)
        if work := self.weighted_sum(spare.flat, 1):
            work.wait()
        return spare.parts

    def reduce_scatter(
        self, shards: Sequence[Tensors], packings: Sequence[Packing], share: float, out: Packed
    ) -> None:
        """Writes the weighted sum of this rank's shard to `out`, which is as long as rank 0's.

        Each rank has a shard, a list of flat tensors, and its packing. Rank 0's is the longest.
        """
        rows = out.flat.new_zeros(self.size, len(out.flat))
        for row, shard in zip(rows, shards, strict=True):
            _pack(shard, row)
        weigh(rows, share, out=rows)
        # Older torch passes complex values on to gloo, which refuses them.
        _reduce_scatter(_as_real(out.flat), _as_real(rows.view(-1)))

    def all_gather(self, shards: Sequence[Tensors], packings: Sequence[Packing]) -> None:
        """Fills each other rank's shard with that rank's values."""
        rows = shards[0][0].new_empty(self.size, packings[0].length)
        own = rows.new_zeros(packings[0].length)
        _pack(shards[self.rank], own)
        _all_gather(rows.view(-1), own)
        for rank, shard in enumerate(shards):
            if shard and rank != self.rank:
                sizes = [len(part) for part in shard]
                torch.split_with_sizes_copy(rows[rank, : sum(sizes)], sizes, out=list(shard))

    def close(self) -> None:
        """Frees the communicator's own resources. The default process group stays."""
        self.is_closed = True
        if self.control is not None:
            dist.destroy_process_group(self.control)
            self.control = None

    def _gather_small(self, payload: bytes) -> list[bytes]:
        frame = len(payload).to_bytes(2, "little") + payload.ljust(self.small_bytes, b"\0")
        frames = torch.empty(self.size * len(frame), dtype=torch.uint8, device="cpu")
        _all_gather(frames, torch.frombuffer(bytearray(frame), dtype=torch.uint8), self.control)
        rows = [row.tobytes() for row in frames.view(self.size, -1).numpy()]
        return [row[2 : 2 + int.from_bytes(row[:2], "little")] for row in rows]

    def _broadcast_flat(self, flat: torch.Tensor) -> None:
        # Sent as bytes, since gloo lacks some dtypes.
        dist.broadcast(flat.view(torch.uint8), src=0)


def weigh(values: torch.Tensor, share: float, out: torch.Tensor) -> torch.Tensor:
    """Writes `values * share` to `out`, which may be `values` itself."""
    # A share of 0 does not multiply: the gradient of a rank with no share may be NaN.
    if not share:
        return out.zero_()
    if out is not values:
        return torch.mul(values, share, out=out)
    return values if share == 1 else values.mul_(share)


def weigh_parts(parts: Tensors, share: float, places: Tensors) -> None:
    for part, place in zip(parts, places, strict=True):
        weigh(part, share, out=place)


def _as_real(values: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(values) if values.is_complex() else values


def _pack(shard: Tensors, buffer: torch.Tensor) -> None:
    if shard:
        torch.cat(list(shard), out=buffer[: sum(len(part) for part in shard)])


def batches_of_one_kind(tensors: Tensors, limit_bytes: int = 4 << 20) -> list[list[torch.Tensor]]:
    """Groups the dense tensors by dtype and device, into lists of about `limit_bytes` at most."""
    batches: list[list[torch.Tensor]] = []
    filling: dict[tuple[torch.dtype, torch.device], tuple[list[torch.Tensor], int]] = {}
    for tensor in tensors:
        if tensor.is_sparse or not tensor.numel():
            continue
        kind = (tensor.dtype, tensor.device)
        if kind not in filling or filling[kind][1] + tensor.nbytes > limit_bytes:
            filling[kind] = [], 0
            batches.append(filling[kind][0])
        batch, size = filling[kind]
        batch.append(tensor)
        filling[kind] = batch, size + tensor.nbytes
    return batches

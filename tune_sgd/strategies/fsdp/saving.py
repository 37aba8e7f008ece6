"""Writing an ordinary checkpoint file from shards. Rank 0 receives and writes one at a time.

torch.distributed.checkpoint is not used: loading its metadata runs a pickle.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from tune_sgd.checkpoint import file
from tune_sgd.distributed.communicator import Communicator
from tune_sgd.errors import CheckpointError
from tune_sgd.utils import dtensors


def write(state: Mapping[str, Any], path: str, comm: Communicator) -> None:
    """Collective. Every rank gives its state, and rank 0 fills the file at its `path`."""
    sharded = list(filter(dtensors.is_sharded, dtensors.tensors_in(state)))
    try:
        places = _write_outline(state, path) if comm.rank == 0 else {}
    except BaseException:
        comm.gather({})
        raise
    # Tied weights share a place in the file, so only the first of them is listed.
    places = comm.gather(places)[0]
    if comm.rank:
        for index in places:
            own = _bytes_of(sharded[index])
            if len(own):
                dist.send(own, dst=0, group=comm.control)
        return
    shards = (each for index, at in places.items() for each in _received(sharded[index], at, comm))
    try:
        _write_at(path, shards)
    finally:
        for _ in shards:  # Receives the rest after an error, or the senders would wait for ever.
            pass


def _write_outline(state: Mapping[str, Any], path: str) -> dict[int, int]:
    """Writes all but the shards. Returns each sharded tensor's file offset, by its index."""
    blanks: dict[tuple[int, torch.Size], torch.Tensor] = {}

    def blank(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout != torch.strided:
            raise CheckpointError("strategy='fsdp' cannot save a sparse tensor. Make it dense")
        if not dtensors.is_sharded(tensor):
            return tensor
        # The blank is never written, so the OS gives it no memory.
        key = dtensors.local(tensor).data_ptr(), tensor.shape
        return blanks.setdefault(key, torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu"))

    with torch.serialization.skip_data():
        file.write(dtensors.map_tensors(blank, state), path)
    outline = torch.load(path, map_location="meta", weights_only=True)
    tensors: Any = zip(dtensors.tensors_in(state), dtensors.tensors_in(outline), strict=True)
    sharded = []
    plain = []
    for tensor, stored in tensors:
        at = stored.untyped_storage()._checkpoint_offset
        if dtensors.is_sharded(tensor):
            sharded.append(at)
        else:
            plain.append((at, torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())))
    _write_at(path, plain)
    firsts = {at: index for index, at in reversed(list(enumerate(sharded)))}
    return {index: at for at, index in sorted(firsts.items())}


def _received(
    tensor: torch.Tensor, at: int, comm: Communicator
) -> Iterator[tuple[int, torch.Tensor]]:
    """Each rank's rows as bytes, with their place in the file."""
    layout = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    for rank in range(comm.size):
        if size := dtensors.rows_of(layout, rank, comm.size).nbytes:
            values = torch.empty(size, dtype=torch.uint8) if rank else _bytes_of(tensor)
            if rank:
                dist.recv(values, src=rank, group=comm.control)
            yield at, values
            at += size


def _write_at(path: str, parts: Iterable[tuple[int, torch.Tensor]]) -> None:
    with file.writing(), open(path, "r+b") as target:
        for at, values in parts:
            target.seek(at)
            target.write(values.numpy().data)


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return dtensors.local(tensor).cpu().contiguous().view(-1).view(torch.uint8)

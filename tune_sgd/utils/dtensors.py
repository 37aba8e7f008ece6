"""Tensors that FSDP has sharded. Rank r holds chunk r of the rows, as `torch.chunk` cuts them."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_T = TypeVar("_T")


def is_sharded(value: Any) -> bool:
    # Avoids importing DTensor, which is slow, in a driver that only loads a model.
    return isinstance(value, torch.Tensor) and hasattr(type(value), "device_mesh")


def local(tensor: Any) -> torch.Tensor:
    """This rank's shard, detached. For a tensor that is not sharded, all of it."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()  # type: ignore[no-any-return]


def whole(tensor: Any) -> torch.Tensor:
    """The tensor with all its rows. Collective if it is sharded."""
    if not is_sharded(tensor):
        return tensor  # type: ignore[no-any-return]
    # Not by `full_tensor`, whose kind of gather gloo lacks for GPUs.
    mesh = tensor.device_mesh
    rows = local(tensor)
    padded = rows.new_zeros(-(-len(tensor) // mesh.size()), *tensor.shape[1:])
    padded[: len(rows)] = rows
    parts = [torch.empty_like(padded) for _ in range(mesh.size())]
    torch.distributed.all_gather(parts, padded, mesh.get_group())
    return torch.cat(parts)[: len(tensor)]


def rows_of(values: torch.Tensor, rank: int, ranks: int) -> torch.Tensor:
    """A view of the rows that `rank` holds. The last ranks may get fewer rows, or none."""
    length = -(-len(values) // ranks)
    return values[rank * length : (rank + 1) * length]


def own_rows(values: torch.Tensor, like: Any) -> torch.Tensor:
    return rows_of(values, like.device_mesh.get_rank(), like.device_mesh.size())


def offset_of(tensor: Any) -> int:
    """How many of the tensor's values come before this rank's shard."""
    if not is_sharded(tensor):
        return 0
    mesh = tensor.device_mesh
    rows = min(len(tensor), mesh.get_rank() * -(-len(tensor) // mesh.size()))
    return int(rows * tensor.numel() // max(1, len(tensor)))


def sharded_like(values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """A copy of the whole `values`, sharded and placed as `like`. Only own rows are read."""
    if not is_sharded(like):
        return values.to(like.device, copy=True)
    copy = torch.empty_like(like, dtype=values.dtype)
    local(copy).copy_(own_rows(values, like))
    return copy


def map_tensors(function: Callable[[torch.Tensor], Any], value: _T) -> _T:
    """Applies `function` to each tensor in a checkpoint's dicts, lists and tuples, in order."""
    if isinstance(value, torch.Tensor):
        return function(value)  # type: ignore[no-any-return]
    kind: Any = type(value)
    if isinstance(value, dict):
        return kind({key: map_tensors(function, item) for key, item in value.items()})  # type: ignore[no-any-return]
    if kind in (list, tuple):
        return kind(map_tensors(function, item) for item in value)  # type: ignore[attr-defined,no-any-return]
    return value


def gathered(value: _T, wanted: bool) -> _T:
    """Collective. `value` with each tensor whole and on the CPU, or None if not `wanted`."""

    def gather(tensor: torch.Tensor) -> torch.Tensor | None:
        values = whole(tensor)
        return values.cpu() if wanted else None

    return map_tensors(gather, value)


def tensors_in(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    map_tensors(found.append, value)
    return found

"""Tensors that FSDP has sharded. Rank r holds chunk r of the rows, as `torch.chunk` cuts them."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

_T = TypeVar("_T")


def is_sharded(value: Any) -> bool:
    # Not by its class, whose import a driver that only loads a model should not pay for.
    return isinstance(value, torch.Tensor) and hasattr(type(value), "device_mesh")


def local(tensor: Any) -> torch.Tensor:
    """The memory that this rank holds of any tensor, outside autograd."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor.detach()  # type: ignore[no-any-return]


def whole(tensor: Any) -> torch.Tensor:
    """Collective if the tensor is sharded."""
    return tensor.detach().full_tensor() if is_sharded(tensor) else tensor  # type: ignore[no-any-return]


def rows_of(values: torch.Tensor, rank: int, ranks: int) -> torch.Tensor:
    """A view. The last ranks may get fewer rows, or none."""
    length = -(-len(values) // ranks)
    return values[rank * length : (rank + 1) * length]


def own_rows(values: torch.Tensor, like: Any) -> torch.Tensor:
    return rows_of(values, like.device_mesh.get_rank(), like.device_mesh.size())


def sharded_like(values: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """A copy of whole `values`, held as `like` is. Of a mapped file it reads this rank's rows."""
    if not is_sharded(like):
        return values.to(like.device, copy=True)
    copy = torch.empty_like(like, dtype=values.dtype)
    local(copy).copy_(own_rows(values, like))
    return copy


def map_tensors(function: Callable[[torch.Tensor], Any], value: _T) -> _T:
    """Through the plain dicts, lists and tuples of a checkpoint, in their order."""
    if isinstance(value, torch.Tensor):
        return function(value)  # type: ignore[no-any-return]
    kind: Any = type(value)
    if isinstance(value, dict):
        return kind({key: map_tensors(function, item) for key, item in value.items()})  # type: ignore[no-any-return]
    if kind in (list, tuple):
        return kind(map_tensors(function, item) for item in value)  # type: ignore[attr-defined,no-any-return]
    return value


def gathered(value: _T, wanted: bool) -> _T:
    """Collective. `value` with whole tensors on the CPU where it is `wanted`, else with None."""

    def gather(tensor: torch.Tensor) -> torch.Tensor | None:
        values = whole(tensor)
        return values.cpu() if wanted else None

    return map_tensors(gather, value)


def tensors_in(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    map_tensors(found.append, value)
    return found

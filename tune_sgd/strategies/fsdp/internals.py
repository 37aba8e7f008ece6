"""All use of the private names of torch's FSDP."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.utils._pytree import tree_map_only


def own_shard_bytes(block: Any) -> torch.Tensor:
    """What this rank adds to an all-gather of the block's weights: its padded shards, in order."""
    (group,) = block._get_fsdp_state()._fsdp_param_groups
    return torch.cat([each._sharded_param_data.view(torch.uint8) for each in group.fsdp_params])


def forget_process_group(mesh: DeviceMesh, blocks: list[Any]) -> None:
    """Replaces FSDP's references to the process group by a stub with its rank and size.

    Gloo closes its sockets, which frees the other ranks, only when no reference is left. FSDP reads
    nothing else from the group, and a DTensor finds the real one by name.
    """
    stub = dist.ProcessGroup(mesh.get_rank(), mesh.size())  # type: ignore[call-arg]
    mesh._pg_registry.clear()
    for block in blocks:
        for group in block._get_fsdp_state()._fsdp_param_groups:
            group.mesh_info.shard_process_group = stub


def make_root(block: Any) -> None:
    """Fixes the root now. FSDP would take the first block called, and allows no reset before."""
    block._get_fsdp_state()._lazy_init()


def without_views(module: torch.nn.Module, inputs: Any, output: Any) -> Any:
    """A forward hook that copies views: an in-place write to one would drop FSDP's own hook."""
    if not torch.is_grad_enabled():
        return None
    views: list[torch.Tensor] = []

    def copied(tensor: torch.Tensor) -> torch.Tensor:
        if tensor._base is None or not tensor.requires_grad:
            return tensor
        views.append(tensor)
        return tensor.clone()

    result = tree_map_only(torch.Tensor, copied, output)
    return result if views else None

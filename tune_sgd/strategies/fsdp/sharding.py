"""Sharding a model, so that no rank ever holds more of it than its creator made."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard

from tune_sgd.distributed.communicator import Communicator
from tune_sgd.errors import SettingsError
from tune_sgd.strategies.base import hook_gradient
from tune_sgd.strategies.fsdp import internals
from tune_sgd.utils import dtensors, meta_init


def shard(model: nn.Module, blocks: list[nn.Module], comm: Communicator) -> None:
    """Collective. Gives each rank its rows of rank 0's weights, and whole buffers."""
    _check(model)
    holders = meta_init.holders_of(model)
    own = {}
    # FSDP would move real tensors to the device whole, so it is given empty ones to shard.
    empty = {old: torch.empty(old.shape, dtype=old.dtype, device="meta") for old in holders}
    for old, values in _values(model, comm):
        is_weight = isinstance(old, nn.Parameter)
        own[old] = dtensors.rows_of(values, comm.rank, comm.size).clone() if is_weight else values
    for old in holders:
        meta_init.put(holders, old, empty[old])
    mesh = DeviceMesh.from_group(dist.group.WORLD, comm.device.type)  # type: ignore[arg-type]
    for block in blocks:
        block.register_forward_hook(internals.without_views)
        fully_shard(block, mesh=mesh, reshard_after_forward=True)
    internals.forget_process_group(mesh, blocks)
    model.to_empty(device=comm.device)
    for old, ((module, name), *_) in holders.items():
        new = getattr(module, name)
        if isinstance(old, nn.Parameter):
            dtensors.local(new).copy_(own.pop(old))
            meta_init.retire(old, new)
            if new.is_floating_point():
                hook_gradient(new, _own_rows)
        else:
            meta_init.put(holders, old, own.pop(old).to(comm.device))


def refusal(what: str, fix: str) -> SettingsError:
    return SettingsError(f"strategy='fsdp' cannot take {what}. {fix}, or use strategy='ddp'.")


def _own_rows(gradient: Any) -> Any:
    """Shards a penalty's gradient, which arrives whole if a weight has fewer rows than ranks."""
    return gradient.redistribute(placements=[Shard(0)])


def _values(model: nn.Module, comm: Communicator) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each parameter and buffer with its whole values, which the caller must not keep."""
    real = [tensor for tensor in meta_init.holders_of(model) if not tensor.is_meta]
    yield from meta_init.first_values(model, comm.gather(meta_init.draw_seed(model))[0])
    for tensor in real:
        values = tensor.detach().to(comm.device)
        comm.broadcast([values])
        yield tensor, values
        if isinstance(tensor, nn.Parameter):
            tensor.data = tensor.new_empty(0)


def _check(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if dtensors.is_sharded(parameter):
            raise refusal(
                f"a second model that holds {name}, or one that is sharded already",
                "Give each parameter to one model, and leave fully_shard out",
            )
        if type(parameter) is not nn.Parameter:
            raise refusal(f"{name}, which is a {type(parameter).__name__}", "Use an nn.Parameter")
        if not parameter.ndim:
            raise refusal(f"the scalar parameter {name}", "Give it the shape (1,)")
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            raise refusal(f"the gradient hook on {name}", "Change its gradient after backward()")
    for name, module in model.named_modules():
        if getattr(module, "sparse", False) is True:
            raise refusal(f"the sparse gradients of {name}", "Set sparse=False")

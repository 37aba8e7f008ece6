"""Clipping gradients by their total norm, whole or in shards."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.optim import Optimizer

from tune_sgd.distributed.communicator import Communicator


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def clip(optimizers: Sequence[Optimizer], max_norm: float) -> None:
    parameters = dict.fromkeys(p for optimizer in optimizers for p in parameters_of(optimizer))
    nn.utils.clip_grad_norm_(parameters, max_norm)


def clip_inside_step(optimizer: Optimizer, max_norm: float | None) -> None:
    if max_norm is None:
        return
    # A fused optimizer unscales inside its step, so its gradients are still scaled.
    scale = getattr(optimizer, "grad_scale", None)
    clip([optimizer], max_norm if scale is None else max_norm * float(scale))


def own_norm(shards: Sequence[torch.Tensor], comm: Communicator, order: float = 2) -> torch.Tensor:
    """The norm of these shards' gradients, on the rank's device even if there are none."""
    norm = nn.utils.get_total_norm([s.grad for s in shards if s.grad is not None], order)
    return norm.to(comm.device, non_blocking=True)


def clip_shards(shards: Sequence[torch.Tensor], max_norm: float, comm: Communicator) -> None:
    """Collective. Clips this rank's shards by the norm of all ranks' shards together."""
    own = own_norm(shards, comm)
    nn.utils.clip_grads_with_norm_(shards, max_norm, comm.total(own.double() ** 2).sqrt().float())

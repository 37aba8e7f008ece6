"""FSDP's collectives, made safe for ranks that do not all call the model equally often.

Under plain FSDP a forward pass is collective, so a rank with one validation batch fewer hangs the
rest. Here each rank first announces what it waits for, and all send shards to one that needs them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule

from tune_sgd.distributed.communicator import Communicator, Tensors, weigh
from tune_sgd.distributed.packing import Packed
from tune_sgd.errors import SettingsError
from tune_sgd.strategies.fsdp import internals

_WEIGHTS, _GRADIENTS, _VALUES, _IDLE, _SCALAR = range(5)


class ServingCommunicator(Communicator):
    """Sends this rank's shards to ranks that still run the model, while it waits for them."""

    def __init__(self, group: Communicator) -> None:
        super().__init__(group.rank, group.size, group.device, group.backend)
        self.round_bytes = group.round_bytes
        #: The real communicator. None from `detach` until the next `attach`.
        self.group: Communicator | None = group
        self._blocks: list[FSDPModule] = []

    def add(self, block: Any, share: Callable[[], float]) -> None:
        """Takes over a sharded block's collectives. `share()` weighs this rank's gradients."""
        number = len(self._blocks)
        self._blocks.append(block)
        block.set_custom_all_gather(_AllGather(self, number))
        block.set_custom_reduce_scatter(_ReduceScatter(self, number, block, share))
        block.set_force_sum_reduction_for_comms(True)
        block.set_gradient_divide_factor(1.0)

    def gather(self, value: Any) -> list[Any]:
        return self.meet(_VALUES, value)

    def idle(self) -> None:
        self.meet(_IDLE, None)

    def meet_for_scalar(self) -> None:
        self.meet(_SCALAR, None)

    def scatter(self, values: Sequence[Any] | None) -> Any:
        return self._live.scatter(values)

    def broadcast(self, tensors: Sequence[torch.Tensor]) -> None:
        self._live.broadcast(tensors)

    def weighted_sum(self, flat: torch.Tensor, share: float) -> dist.Work | None:
        return self._live.weighted_sum(flat, share)

    def sum_parts(self, parts: Tensors, share: float, spare: Packed) -> Tensors:
        return self._live.sum_parts(parts, share, spare)

    def meet(self, kind: int, value: Any) -> list[Any]:
        """Serves the other ranks until this `kind` of collective can run. Returns all values."""
        while True:
            kinds, values = zip(*self._live.gather((kind, value)), strict=True)
            if _WEIGHTS in kinds:
                wanted = values[kinds.index(_WEIGHTS)]
                if kind == _WEIGHTS and value == wanted:
                    return list(values)
                own = internals.own_shard_bytes(self._blocks[wanted])
                dist.all_gather_single(own.new_empty(self.size * len(own)), own)
            elif _SCALAR in kinds and len(set(kinds)) > 1:
                raise SettingsError(
                    "Only some ranks compute a number from sharded weights or gradients, such as a "
                    "norm. Compute it on every rank, and add a weight penalty only in training: "
                    "ranks may have unequal numbers of validation batches."
                )
            elif kind == _IDLE or len(set(kinds)) == 1:
                return list(values)
            elif _IDLE not in kinds:
                raise _uneven_backward()

    @property
    def _live(self) -> Communicator:
        if self.group is None:
            raise SettingsError("The other ranks have left, and their shards of the model too.")
        return self.group


class _Collective:
    """The interface of FSDP's `AllGather` and `ReduceScatter`."""

    def __init__(self, comm: ServingCommunicator, number: int) -> None:
        self._comm = comm
        self._number = number

    def allocate(self, size: Sequence[int], **kind: Any) -> torch.Tensor:
        return torch.empty(*size, **kind)


class _AllGather(_Collective):
    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **_: Any) -> None:
        self._comm.meet(_WEIGHTS, self._number)
        dist.all_gather_single(output_tensor.view(torch.uint8), input_tensor.view(torch.uint8))


class _ReduceScatter(_Collective):
    def __init__(
        self, comm: ServingCommunicator, number: int, block: nn.Module, share: Callable[[], float]
    ) -> None:
        super().__init__(comm, number)
        self._share = share
        #: The parameters that got a gradient. FSDP packs only those, so the ranks must agree.
        self._reached: set[int] = set()
        self._watched: set[int] = set()
        # `_watch` runs after FSDP's own hook, and so sees the gathered parameters.
        block.register_forward_pre_hook(torch.compiler.disable(self._watch))

    def __call__(self, output_tensor: torch.Tensor, input_tensor: torch.Tensor, **_: Any) -> None:
        own = self._number, hash(tuple(sorted(self._reached)))
        self._reached.clear()
        if len(set(self._comm.meet(_GRADIENTS, own))) > 1:
            raise _uneven_backward()
        weigh(input_tensor, self._share(), out=input_tensor)
        dist.reduce_scatter_single(output_tensor, input_tensor)

    def _watch(self, block: nn.Module, inputs: Any) -> None:
        # The garbage collector cannot see through a tensor's hook, so the hook must not hold self.
        reached = self._reached
        for index, parameter in enumerate(block.parameters()):
            is_gathered = type(parameter) is nn.Parameter
            if is_gathered and parameter.requires_grad and index not in self._watched:
                self._watched.add(index)
                parameter.register_post_accumulate_grad_hook(
                    lambda _, index=index: reached.add(index)
                )


def _uneven_backward() -> SettingsError:
    return SettingsError(
        "The ranks' backward passes differ in number, or reach different parameters, which "
        "strategy='fsdp' cannot sum. Let every rank take the same branches of the model and call "
        "backward() equally often, or use strategy='ddp'."
    )

"""The strategy class of strategy="fsdp"."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.optim import Optimizer

from tune_sgd.checkpoint import frozen, weights
from tune_sgd.distributed.communicator import Communicator
from tune_sgd.errors import SettingsError
from tune_sgd.strategies.base import Models, Strategy
from tune_sgd.strategies.clipping import parameters_of
from tune_sgd.strategies.fsdp import internals, scalars
from tune_sgd.strategies.fsdp.blocks import blocks_of, matches
from tune_sgd.strategies.fsdp.exchange import ServingCommunicator
from tune_sgd.strategies.fsdp.sharding import refusal, shard
from tune_sgd.strategies.parameter_server import ANY_ELEMENTWISE, ELEMENTWISE
from tune_sgd.strategies.replication import check_same_layout
from tune_sgd.utils import dtensors


class FSDPStrategy(Strategy):
    """A backward pass leaves each rank its rows of the summed gradients, and it updates those."""

    is_sharded = True

    def __init__(self, *args: Any) -> None:
        if not hasattr(FSDPModule, "reset_iter_state"):
            raise SettingsError(
                f"strategy='fsdp' needs torch 2.13 or newer, but this is {torch.__version__}. "
                "Upgrade torch, or use strategy='ddp'."
            )
        super().__init__(*args)
        self._roots: list[Any] = []
        self._server = self._serve()
        scalars.join_through(self._server)

    def place(self, models: Models) -> None:
        check_same_layout(models, self.comm)
        parameters = [parameter for model in models for parameter in model.parameters()]
        if len(set(parameters)) < len(parameters):
            raise refusal("two models that share a parameter", "Put both in one module")
        for model in models:
            blocks = blocks_of(model, self.fsdp_wrap)
            shard(model, blocks, self.comm)
            for block in blocks:
                self._server.add(block, self._share_now)
            inner = {module for block in blocks for module in list(block.modules())[1:]}
            for root in (block for block in blocks if block not in inner):
                internals.make_root(root)
                self._roots.append(root)
            if not self.checkpoint_frozen:
                self.built[model] = frozen.digests_of(weights.state_of(model, keep_vars=True))

    def set_up_optimizers(self, optimizers: Sequence[Optimizer]) -> None:
        super().set_up_optimizers(optimizers)
        for kind in self.fsdp_wrap:
            if not any(matches(module, [kind]) for module in nn.ModuleList(self.models).modules()):
                raise SettingsError(
                    f"fsdp_wrap names {getattr(kind, '__name__', kind)}, but no model has a module "
                    "of that class. Name the class of the model's repeated blocks."
                )

    def follow_optimizers(self) -> None:
        for optimizer in self.optimizers:
            # Other optimizers may take a norm over a whole weight, or keep state in any form.
            if type(optimizer) not in ELEMENTWISE:
                raise refusal(f"the optimizer {type(optimizer).__name__}", f"Use {ANY_ELEMENTWISE}")
        if not all(dtensors.is_sharded(p) for each in self.optimizers for p in parameters_of(each)):
            raise refusal(
                "a trained parameter that is in no model, such as a loss's own",
                "Move it into the model",
            )
        super().follow_optimizers()

    def attach(self, comm: Communicator) -> None:
        self._server.group = comm

    def detach(self) -> None:
        self._server.group = None
        # An error may have ended a pass midway, with a block still gathered.
        for root in self._roots:
            root.reset_iter_state()

    def padding_passes(self, passes: int) -> int:
        return int(max(self.comm.gather(passes))) - passes

    def _share_now(self) -> float:
        return self.share if self.in_step else 1 / self.comm.size

    def _serve(self) -> ServingCommunicator:
        """Wraps the communicator, so that this rank serves its shards whenever it waits."""
        self.comm = ServingCommunicator(self.comm)
        return self.comm

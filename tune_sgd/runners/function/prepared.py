"""`Prepared`: the objects that the function has handed to `trial.prepare`."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from tune_sgd.checkpoint.stateful import has_state
from tune_sgd.runners.models import refuse_lazy_layers
from tune_sgd.training.lockstep_run import LockstepRun
from tune_sgd.training.optimizer_state import follow_models, is_stock
from tune_sgd.training.user_code import mistake


class Prepared:
    """The modules, optimizers and schedulers go to the run's state, and the rest stays here."""

    def __init__(self, run: LockstepRun) -> None:
        self.comm = run.comm
        self.strategy = run.strategy
        self.state = run.state
        self.strategy.before_update = _refuse_early_update
        self.loader: DataLoader[Any] | None = None
        #: The objects that are restored whole.
        self.others: list[Any] = []
        #: What `load_model` gives, if not the trained modules.
        self.inference: list[nn.Module] = []
        #: `trial.state`.
        self.values: dict[str, Any] = {}
        self.is_built = False

    @property
    def stateful(self) -> list[Any]:
        strategy = self.strategy
        return [*strategy.models, *strategy.optimizers, *self.state.schedulers, *self.others]

    @property
    def scales_loss(self) -> bool:
        scalers = (each for each in self.others if isinstance(each, torch.amp.GradScaler))
        return any(scaler.is_enabled() for scaler in scalers)

    def add(self, thing: Any) -> None:
        """Collective."""
        if thing is None or any(thing is each for each in (*self.stateful, self.loader)):
            return
        if isinstance(thing, nn.Module):
            self._add_module(thing)
        elif isinstance(thing, Optimizer):
            follow_models(thing)
            self.strategy.add_optimizer(thing)
        elif isinstance(thing, LRScheduler):
            self.state.schedulers.append(thing)
        elif isinstance(thing, DataLoader):
            if self.loader is not None:
                raise mistake(
                    "prepare takes one loader, the one to train on. Give a validation or test "
                    "loader to trial.prepare_eval."
                )
            self.loader = thing
        elif has_state(thing):
            self.others.append(thing)
        else:
            raise mistake(
                f"prepare cannot take a {type(thing).__name__}. Give it modules, optimizers, "
                "schedulers, a DataLoader, and objects with state_dict() and load_state_dict(), "
                "each as an argument of its own. Plain values need no preparing."
            )

    def finish_building(self) -> None:
        """Collective. See `TrainState.finish_building`."""
        strategy = self.strategy
        if strategy.optimizers and not strategy.models:
            raise mistake("An optimizer was prepared, but no model. Give it to trial.prepare too.")
        for optimizer in strategy.optimizers:
            if optimizer.state and is_stock(optimizer) and self.comm.device.type != "cpu":
                # Adagrad makes its state as it is built, which may be before the model has moved.
                optimizer.load_state_dict(optimizer.state_dict())
        strategy.set_up_optimizers(strategy.optimizers)
        self.state.finish_building("manual")
        self.is_built = True

    def share_buffers(self) -> None:
        """Collective. Gives every rank the buffers of rank 0, such as BatchNorm's statistics."""
        if self.is_built:
            self.strategy.buffers.share(self.comm)
        else:
            self.comm.gather(None)

    def _add_module(self, module: nn.Module) -> None:
        refuse_wrapped(module)
        refuse_lazy_layers(module, before="preparing it")
        self.comm.at("prepare()")
        inside = set(nn.ModuleList(self.strategy.models).modules())
        if not (self.strategy.is_sharded and module in inside):
            self.strategy.place([module])
        for optimizer in self.strategy.optimizers:
            follow_models(optimizer)
        # A stock loss learns nothing, and its class weights may be a hyperparameter.
        if not (is_stock(module) and isinstance(module, torch.nn.modules.loss._Loss)):
            self.strategy.models.append(module)


def refuse_wrapped(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            raise mistake(
                f"The model is in a {type(module).__name__}. Remove the line that wraps it, and "
                "prepare the bare module: its gradients are averaged for you."
            )


def _refuse_early_update(index: int) -> None:
    raise mistake(
        "A prepared optimizer steps before the trial's loop, where nothing can be restored. Count "
        "with `for epoch in trial.epochs(n)` or `for step in trial.steps(n)` in place of range."
    )

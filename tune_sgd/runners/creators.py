"""Calling the creators of models, loss, optimizers and schedulers, and checking the results."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from tune_sgd.distributed.communicator import Communicator
from tune_sgd.errors import SettingsError
from tune_sgd.runners.models import refuse_lazy_layers
from tune_sgd.settings.checks import accepts
from tune_sgd.settings.groups import StrategySettings
from tune_sgd.strategies import choose_strategy
from tune_sgd.strategies.base import Strategy
from tune_sgd.strategies.clipping import parameters_of
from tune_sgd.utils.timeline import Timeline


class Components(NamedTuple):
    """What the creators have built."""

    #: Holds the models and the optimizers.
    strategy: Strategy
    #: None if the user gave none.
    criterion: Any
    schedulers: list[Any]


def build_components(
    code: Mapping[str, Any],
    config: dict[str, Any],
    comm: Communicator,
    settings: StrategySettings,
    timeline: Timeline,
    user_steps: bool = False,
    checkpoint_frozen: bool = True,
) -> Components:
    """Collective. Calls the creators. With `user_steps`, an operator may call `backward()`."""
    built = code["model_creator"](config)
    models = _as_list(built)
    _check_models(models, built)
    strategy_class = choose_strategy(models, comm.size, settings, user_steps)
    strategy = strategy_class(models, comm, settings, timeline)
    strategy.checkpoint_frozen = checkpoint_frozen
    strategy.fsdp_wrap = code.get("fsdp_wrap", ())
    strategy.set_up_models()

    criterion = _build_criterion(code.get("loss_creator"), config)
    if "optimizer_creator" in code:
        made = code["optimizer_creator"](built, config)
    else:
        made = _default_optimizer(models, config)
    if isinstance(made, list | tuple) and len(made) == 2 and callable(made[0]):
        if criterion is not None:
            raise SettingsError(
                "optimizer_creator returned (criterion, optimizer), and there is a loss_creator "
                "too. Return the optimizer alone, or leave out loss_creator."
            )
        criterion, made = made
    optimizers = _as_list(made)
    if isinstance(criterion, nn.Module):
        criterion.to(comm.device)
    _check_optimizers(optimizers, made, [*models, criterion])

    schedulers = []
    if "scheduler_creator" in code:
        schedulers = _build_schedulers(code["scheduler_creator"](made, config))
    strategy.set_up_optimizers(optimizers)
    return Components(strategy, criterion, schedulers)


def _as_list(made: Any) -> list[Any]:
    return list(made) if isinstance(made, list | tuple) else [made]


def _kinds(made: Any) -> str:
    if isinstance(made, list | tuple):
        return f"({', '.join(type(item).__name__ for item in made)})"
    return "None" if made is None else f"a {type(made).__name__}"


def _check_models(models: Sequence[Any], built: Any) -> None:
    if not models or not all(isinstance(model, nn.Module) for model in models):
        raise SettingsError(
            f"model_creator returned {_kinds(built)}. Expected a torch.nn.Module, or a list or "
            "tuple of them."
        )
    for model in models:
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            raise SettingsError(
                f"model_creator returned a {type(model).__name__}. Return the bare module: its "
                "gradients are exchanged for you."
            )
        refuse_lazy_layers(model)


def _build_criterion(creator: Any, config: dict[str, Any]) -> Any:
    if creator is None:
        return None
    criterion = creator() if isinstance(creator, type) and accepts(creator, 0) else creator(config)
    if not callable(criterion) or isinstance(criterion, type):
        raise SettingsError(
            f"loss_creator returned {_kinds(criterion)}. Expected something to call as "
            "criterion(output, target), such as torch.nn.CrossEntropyLoss()."
        )
    return criterion


def _default_optimizer(models: Sequence[nn.Module], config: Mapping[str, Any]) -> Optimizer:
    parameters = list(nn.ModuleList(models).parameters())
    if not parameters:
        raise SettingsError("The model from model_creator has no parameters to train.")
    return torch.optim.SGD(parameters, lr=config.get("lr", 0.01))


def _check_optimizers(optimizers: Sequence[Any], made: Any, owners: Sequence[Any]) -> None:
    if not optimizers or not all(isinstance(optimizer, Optimizer) for optimizer in optimizers):
        raise SettingsError(
            f"optimizer_creator returned {_kinds(made)}. Expected an optimizer, a list or tuple "
            "of them, or (criterion, optimizer)."
        )
    known = {p for owner in owners if isinstance(owner, nn.Module) for p in owner.parameters()}
    if any(p not in known for optimizer in optimizers for p in parameters_of(optimizer)):
        raise SettingsError(
            "An optimizer has a parameter that is in no model and not in the loss. Build it on the "
            "model that optimizer_creator is given, or return its module from model_creator too."
        )


def _build_schedulers(made: Any) -> list[Any]:
    # None lets a search choose between a schedule and a constant rate.
    schedulers = [] if made is None else _as_list(made)
    methods = ("step", "state_dict", "load_state_dict")
    for scheduler in schedulers:
        has_methods = all(hasattr(scheduler, name) for name in methods)
        if not has_methods or isinstance(scheduler, Optimizer | type):
            raise SettingsError(
                f"scheduler_creator returned {_kinds(made)}. Expected a learning-rate scheduler, "
                "or a list or tuple of them."
            )
    return schedulers

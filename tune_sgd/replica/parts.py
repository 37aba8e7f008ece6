"""Calling the creators of models, loss, optimizers and schedulers, and checking the results."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from tune_sgd.errors import SettingsError
from tune_sgd.settings.checks import accepts
from tune_sgd.sync.base import parameters_of
from tune_sgd.sync.group import Group


@dataclass(frozen=True)
class Parts:
    models: list[nn.Module]
    #: None if the user gave none.
    criterion: Any
    optimizers: list[Optimizer]
    schedulers: list[Any]


def build_parts(code: Mapping[str, Any], config: dict[str, Any], group: Group) -> Parts:
    """Collective. Every rank ends with rank 0's weights."""
    built = code["model_creator"](config)
    models = _as_list(built)
    _check_models(models, built)
    for model in models:
        model.to(group.device)
    _compare_ranks(models, group)
    group.broadcast([t for m in models for t in itertools.chain(m.parameters(), m.buffers())])

    criterion = _build_criterion(code.get("loss_creator"), config)
    if "optimizer_creator" in code:
        made = code["optimizer_creator"](built, config)
    else:
        made = _default_optimizer(models, config)
    if _is_criterion_and_optimizer(made):
        if criterion is not None:
            raise SettingsError(
                "optimizer_creator returned (criterion, optimizer), and there is a loss_creator "
                "too. Return the optimizer alone, or leave out loss_creator."
            )
        criterion, made = made
    optimizers = _as_list(made)
    _check_optimizers(optimizers, made, models)
    if isinstance(criterion, nn.Module):
        criterion.to(group.device)

    schedulers = []
    if "scheduler_creator" in code:
        schedulers = _build_schedulers(code["scheduler_creator"](made, config))
    return Parts(models, criterion, optimizers, schedulers)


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
        if any(map(nn.parameter.is_lazy, itertools.chain(model.parameters(), model.buffers()))):
            raise SettingsError(
                "model_creator returned a model with lazy layers whose shapes are unknown. Call "
                "it once on a sample batch before returning it."
            )


def _compare_ranks(models: Sequence[nn.Module], group: Group) -> None:
    layout = [
        f"{name} {tuple(tensor.shape)} {tensor.dtype}{'' if tensor.requires_grad else ' frozen'}"
        for model in models
        for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers())
    ]
    if len(set(group.gather(zlib.crc32(repr(layout).encode())))) == 1:
        return
    first, *others = group.gather(layout)
    rank, other = next((rank, o) for rank, o in enumerate(others, 1) if o != first)
    pairs = itertools.zip_longest(first, other, fillvalue="nothing")
    ours, theirs = next(pair for pair in pairs if pair[0] != pair[1])
    raise SettingsError(
        f"The ranks built different models: rank 0 has {ours} where rank {rank} has {theirs}. "
        "model_creator must depend only on the config and the global random generators."
    )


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


def _is_criterion_and_optimizer(made: Any) -> bool:
    return isinstance(made, list | tuple) and len(made) == 2 and callable(made[0])


def _check_optimizers(optimizers: Sequence[Any], made: Any, models: Sequence[nn.Module]) -> None:
    if not optimizers or not all(isinstance(optimizer, Optimizer) for optimizer in optimizers):
        raise SettingsError(
            f"optimizer_creator returned {_kinds(made)}. Expected an optimizer, a list or tuple "
            "of them, or (criterion, optimizer)."
        )
    known = {parameter for model in models for parameter in model.parameters()}
    if any(p not in known for optimizer in optimizers for p in parameters_of(optimizer)):
        raise SettingsError(
            "An optimizer has a parameter that is in no model, so it would be neither averaged "
            "nor saved. Return the module that holds it from model_creator too."
        )


def _build_schedulers(made: Any) -> list[Any]:
    # None lets a search choose between a schedule and a constant rate.
    schedulers = [] if made is None else _as_list(made)
    methods = ("step", "state_dict", "load_state_dict")
    if not all(
        all(hasattr(scheduler, name) for name in methods)
        and not isinstance(scheduler, Optimizer | type)
        for scheduler in schedulers
    ):
        raise SettingsError(
            f"scheduler_creator returned {_kinds(made)}. Expected a learning-rate scheduler, or "
            "a list or tuple of them."
        )
    return schedulers

"""Choosing how a run's gradients become new weights."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn
from torch.optim import Optimizer

from tune_sgd.settings import StepSettings
from tune_sgd.sync import flat
from tune_sgd.sync.base import Sync
from tune_sgd.sync.ddp import DistributedSync
from tune_sgd.sync.group import Group
from tune_sgd.sync.parameter_server import ParameterServer
from tune_sgd.timeline import Timeline


def make_sync(
    models: Sequence[nn.Module],
    optimizers: Sequence[Optimizer],
    group: Group,
    settings: StepSettings,
    timeline: Timeline,
    user_steps: bool = False,
) -> Sync:
    """`user_steps` says that an operator may call `backward()` itself."""
    kind: type[Sync] = DistributedSync
    if group.size == 1:
        kind = Sync
    elif settings.strategy == "ps":
        kind = ParameterServer
    elif not user_steps and flat.suits(models, settings):
        kind = flat.FlatSync
    return kind(models, optimizers, group, settings, timeline)

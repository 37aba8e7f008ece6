"""Choosing how a run's gradients become new weights."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn
from torch.optim import Optimizer

from tune_sgd.settings import StepSettings
from tune_sgd.sync.base import Sync
from tune_sgd.sync.ddp import DistributedSync
from tune_sgd.sync.group import Group
from tune_sgd.sync.parameter_server import ParameterServer
from tune_sgd.timeline import Timeline

_STRATEGIES: dict[str, type[Sync]] = {"ddp": DistributedSync, "ps": ParameterServer}


def make_sync(
    models: Sequence[nn.Module],
    optimizers: Sequence[Optimizer],
    group: Group,
    settings: StepSettings,
    timeline: Timeline,
) -> Sync:
    kind = Sync if group.size == 1 else _STRATEGIES[settings.strategy]
    return kind(models, optimizers, group, settings, timeline)

"""The stepwise runner's settings."""

from dataclasses import dataclass

from tune_sgd.runners.operator.settings import Creator, Creators
from tune_sgd.settings.checks import check_count, function_of, one_of
from tune_sgd.settings.declaration import borrowed, setting
from tune_sgd.settings.groups import ReplicaSettings, RunSettings, StrategySettings


@dataclass(frozen=True, kw_only=True)
class StepwiseSettings(ReplicaSettings, StrategySettings, RunSettings):
    """What `DistributedSGD` takes."""

    runner = "tune_sgd.runners.stepwise.runner:StepwiseRunner"

    model_creator: Creator | None = setting(
        None, function_of("worker_idx", "device_idx"), code=True, required=True
    )
    """``f(worker_idx, device_idx)``: a module whose call gives its mean loss."""
    optimizer_creator: Creator | None = borrowed(Creators, "optimizer_creator")
    strategy: str = setting("ddp", one_of("ddp", "ps", simple="ddp"))
    """``"ps"`` is a sharded parameter server. ``"simple"`` means ``"ddp"``."""
    devices_per_worker: int = setting(1, check_count)
    """The replicas that make one worker."""

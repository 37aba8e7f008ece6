"""The settings that frameworks' runners share. They import no torch."""

from collections.abc import Mapping
from dataclasses import dataclass

from tune_sgd.runners.function.settings import FunctionSettings
from tune_sgd.settings.declaration import borrowed
from tune_sgd.settings.groups import DataSettings, PoolSettings, RunSettings, TrialSettings


@dataclass(frozen=True, kw_only=True)
class FrameworkSettings(TrialSettings, PoolSettings, RunSettings):
    """What the trials of both Lightning and transformers take."""

    has_flat_names = False

    worst: Mapping[str, float] | None = borrowed(FunctionSettings, "worst")
    sync_batch_norm: bool | None = borrowed(FunctionSettings, "sync_batch_norm")
    data_seed: int = borrowed(DataSettings, "data_seed")

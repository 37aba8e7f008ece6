"""The function runner's settings. They import no torch, since the coordinator reads them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from tune_sgd.settings import checks
from tune_sgd.settings.declaration import borrowed, setting
from tune_sgd.settings.groups import (
    Advice,
    DataSettings,
    PoolSettings,
    RunSettings,
    TrainingSettings,
    TrialSettings,
)
from tune_sgd.utils.metrics import is_number


def _check_worst(name: str, value: Any) -> dict[str, float]:
    table = checks.check_dict(name, value)
    if not all(isinstance(k, str) and is_number(v) and math.isfinite(v) for k, v in table.items()):
        raise checks.refuse(name, value, "Give a finite number for each key, as in {'r2': -1}.")
    return table


@dataclass(frozen=True)
class FunctionSettings(TrialSettings, PoolSettings, RunSettings):
    """What `tune_sgd.as_trainable` takes."""

    runner = "tune_sgd.runners.function.runner:FunctionRunner"
    has_flat_names = False
    advice = Advice(
        loss_weight="before each backward(), tell trial.loss_weight(n)",
        summed_loss=" Or call trial.loss_weight('sum') before each backward().",
        lost_state=(
            "Work it out from trial.global_step, or pass it to trial.prepare as an object with "
            "state_dict and load_state_dict."
        ),
        shared_file="Write under trial.folder.",
    )

    train: Callable[..., Any] | None = setting(
        None, checks.function_of("config", "trial"), code=True, required=True
    )
    """``f(config, trial)``, which every replica runs."""
    _: KW_ONLY
    worst: Mapping[str, float] | None = setting(
        None, _check_worst, shown="by the mode or the key's name"
    )
    """What a diverged trial reports for each key."""
    strategy: str = setting("ddp", checks.one_of("ddp", "fsdp"))
    """``"fsdp"`` shards the prepared modules. See `Large models <large-models.rst>`__."""
    fsdp_wrap: Sequence[type | str] | None = borrowed(TrainingSettings, "fsdp_wrap")
    sync_batch_norm: bool | None = borrowed(TrainingSettings, "sync_batch_norm")
    checkpoint_frozen: bool = borrowed(TrainingSettings, "checkpoint_frozen")
    data_seed: int = borrowed(DataSettings, "data_seed")
    shard_data: bool = borrowed(DataSettings, "shard_data")
    validation_samples: int | None = borrowed(DataSettings, "validation_samples")
    shard_validation: bool | None = borrowed(DataSettings, "shard_validation")

"""The Composer runner's settings. They import neither Composer nor torch."""

import re
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from tune_sgd.settings.checks import check_dict, check_flag, function_of, refuse
from tune_sgd.settings.declaration import borrowed, setting
from tune_sgd.settings.groups import PoolSettings, ReplicaSettings, RunSettings, TrialSettings


def _check_interval(name: str, value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[1-9]\d*(ep|ba)", value):
        raise refuse(name, value, "Give whole epochs or batches, as in '1ep' or '50ba'.")
    return value


def _refuse_growth(name: str, value: Any) -> None:
    raise refuse(name, value, "Composer's batch is per device, so growing would change it.")


@dataclass(frozen=True)
class ComposerSettings(TrialSettings, ReplicaSettings, RunSettings):
    """What `MosaicTrainer` takes."""

    runner = "tune_sgd.mosaic.runner:ComposerRunner"
    # Composer cuts its own batches, and saves its own state.
    unchecked = ("workers", "pause")

    trainer_init_per_worker: Callable[[dict[str, Any]], Any] | None = setting(
        None, function_of("config"), code=True, required=True
    )
    """``f(config)``: a ``composer.Trainer`` with a ``train_dataloader`` and a ``max_duration``."""
    _: KW_ONLY
    trainer_init_config: Mapping[str, Any] | None = setting(
        None, check_dict, shown="``{}``", alias_of="config"
    )
    """Its ``config``. A trial's hyperparameters are laid over it."""
    report_interval: str = setting("1ep", _check_interval)
    """Whole epochs, or batches as in ``"50ba"``."""
    keep_loggers: bool = setting(False, check_flag)
    """Keeps the Trainer's own loggers and progress bar. Callbacks always stay."""
    max_workers: int | None = setting(None, _refuse_growth, flat=False)
    """Refused."""
    num_replicas: int | None = borrowed(PoolSettings, "num_replicas")

    def for_rehearsal(self, batches: int) -> dict[str, Any]:
        return {"report_interval": f"{batches}ba"}

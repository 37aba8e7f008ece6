"""`as_trainable`: a LightningModule as a Tune trainable."""

from collections.abc import Callable
from typing import Any

from tune_sgd.lightning.settings import LightningSettings
from tune_sgd.settings.declaration import function_taking
from tune_sgd.trial.framework import FrameworkTrainable


class LightningTrainable(FrameworkTrainable):
    """A Tune trainable in which each trial is one `Trainer.fit` on a pool of replicas."""

    _settings_class = LightningSettings


@function_taking(LightningSettings)
def as_trainable(
    module_creator: Callable[[dict[str, Any]], Any] | None = None,
    data_creator: Callable[[dict[str, Any]], Any] | None = None,
    **settings: Any,
) -> type[LightningTrainable]:
    """A trainable for `sweep`, `tune.run` or `Tuner` that fits `module_creator(config)`.

    `config` holds the trial's hyperparameters. A trial's config can override these settings under
    the key "tune_sgd". docs/lightning.rst describes them.
    """
    creators = {"module_creator": module_creator, "data_creator": data_creator}
    return LightningTrainable._with_settings(creators | settings)

"""`as_trainable`: a training function as a Tune trainable."""

from collections.abc import Callable
from typing import Any, ClassVar

from ray.tune.result import RESULT_DUPLICATE

from tune_sgd.runners.function.settings import FunctionSettings
from tune_sgd.settings.declaration import function_taking
from tune_sgd.settings.groups import TrialSettings
from tune_sgd.settings.sources import SettingsSource, resolve
from tune_sgd.trial.trainable import PoolTrainable
from tune_sgd.utils.metrics import NOTHING_NEW


class FunctionTrainable(PoolTrainable):
    """A Tune trainable in which each trial runs `train(config, trial)` on a pool of replicas."""

    _settings_class: ClassVar[type[TrialSettings]] = FunctionSettings
    _stored_name: ClassVar[str | None] = "LoopTrainable"

    def step(self) -> dict[str, Any]:
        """One iteration. Tune calls it."""
        result = super().step()
        if result.pop(NOTHING_NEW, False):
            # Tune then ends the trial on its last row, as it does for its own functions.
            result[RESULT_DUPLICATE] = True
        return result


@function_taking(FunctionSettings)
def as_trainable(
    train: Callable[..., Any] | None = None, **settings: Any
) -> type[FunctionTrainable]:
    """A trainable for `tune.run` or `Tuner` that runs `train(config, trial)` on every replica.

    `config` holds the trial's hyperparameters, and `trial` is a `TrialContext`. A trial's config
    can override these settings under the key "tune_sgd". docs/loop.rst describes both.
    """
    source = SettingsSource.from_keywords(FunctionSettings, {"train": train, **settings})
    if train is None:
        resolve(FunctionSettings, source, default_seed=0)  # Raises that it is missing.
    return FunctionTrainable._bind(source)

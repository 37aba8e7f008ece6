"""The trainable as `sweep` runs it."""

import zlib
from typing import Any

from ray.tune import schedulers

from tune_sgd.errors import SettingsError
from tune_sgd.patches import tune as patches
from tune_sgd.patches.tune.goals import goal_of_sweep
from tune_sgd.pool.session import Session
from tune_sgd.settings.sources import SettingsSource
from tune_sgd.trial.trainable import PoolTrainable


class _FailsAtFirstCall(PoolTrainable):
    """Raises `setup`'s error at the first call. In a constructor, it would lose its type."""

    _refusal: SettingsError | None = None

    def setup(self, config: dict[str, Any], **parameters: Any) -> None:
        self._refusal = None
        try:
            super().setup(config, **parameters)
        except SettingsError as error:
            self._refusal = error

    def _live_session(self) -> Session[Any]:
        if self._refusal is not None:
            raise self._refusal
        return super()._live_session()


def with_defaults(
    trainable: type[PoolTrainable],
    scheduler: schedulers.TrialScheduler | None,
    metric: str,
    mode: str,
    max_iterations: int | None,
    force_resume: bool = False,
    run_key: str | None = None,
    sweep_id: str = "",
) -> type[PoolTrainable]:
    """A subclass with the settings that `sweep` prefers, and with the sweep's goal."""
    # Before the run makes its staging folder, also for a trainable that `as_trainable` never saw.
    patches.install()
    # With half the trials diverged, ASHA itself would stop nobody.
    is_asha = isinstance(scheduler, schedulers.ASHAScheduler)
    values = {"coordinator_cpus": 0.0, "stop_on_divergence": is_asha}
    values |= {k: v for k, v in trainable._bound.values.items() if k not in values or v is not None}
    bound = SettingsSource(trainable._settings_class, values)
    goal = goal_of_sweep(scheduler, metric, mode, max_iterations)._replace(run_key=run_key)
    attributes = {"_bound": bound, "_bound_goal": goal, "__module__": __name__}
    attributes |= {"_is_forced": force_resume, "_sweep_id": sweep_id}
    # Tune registers a class by its name, so a sweep with another goal must not share it.
    name = f"{trainable.__name__}_{zlib.crc32(repr((goal, force_resume)).encode()):08x}"
    return type(name, (trainable, _FailsAtFirstCall), attributes)

"""`MosaicTrainer` and `MosaicTrainable`."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ray import tune

from tune_sgd.errors import SettingsError, TuneSGDError
from tune_sgd.mosaic.settings import ComposerSettings
from tune_sgd.patches.cluster import may_autoscale
from tune_sgd.patches.tune.interrupts import ending_cleanly
from tune_sgd.pool.start_ray import init
from tune_sgd.settings.checks import refuse
from tune_sgd.settings.declaration import function_taking, method_taking
from tune_sgd.settings.sources import SettingsSource, resolve, resolve_resources
from tune_sgd.trial import resources
from tune_sgd.trial.loggers import loggers
from tune_sgd.trial.trainable import PoolTrainable


@dataclass(frozen=True, kw_only=True)
class _FitArguments(ComposerSettings):
    #: With no other trial to make room for, the coordinator needs no CPU of its own.
    coordinator_cpus: float = 0
    run_config: tune.RunConfig | None = None


class MosaicTrainable(PoolTrainable):
    """A Tune trainable in which each trial is a Composer Trainer on a pool of replicas.

    The trial's config holds `trainer_init_per_worker` and any other setting of `MosaicTrainer`.
    Its other keys are laid over `trainer_init_config`.
    """

    _settings_class = ComposerSettings


class MosaicTrainer:
    """Trains one Composer Trainer on a pool of replicas, as a sweep of one trial.

    Args:
        trainer_init_per_worker: `f(config)`, which returns a `composer.Trainer` on each replica.
        trainer_init_config: Its `config`. Keys named under "log_keys" are in every result.
        num_workers: The number of replicas.
        use_gpu: One GPU for each replica.
        run_config: A `ray.tune.RunConfig`.

    docs/composer.rst lists the other settings.
    """

    @method_taking(_FitArguments)
    def __init__(
        self,
        trainer_init_per_worker: Callable[[dict[str, Any]], Any],
        *,
        run_config: tune.RunConfig | None = None,
        **settings: Any,
    ) -> None:
        if run_config is not None and not isinstance(run_config, tune.RunConfig):
            raise refuse("run_config", run_config, "Give a ray.tune.RunConfig.")
        settings.setdefault("coordinator_cpus", _FitArguments.coordinator_cpus)
        self._trainable = self.as_trainable(trainer_init_per_worker, **settings)
        resolve(ComposerSettings, self._trainable._bound, default_seed=0)
        self._run_config = run_config

    @staticmethod
    @function_taking(ComposerSettings)
    def as_trainable(
        trainer_init_per_worker: Callable[[dict[str, Any]], Any] | None = None, **settings: Any
    ) -> type[MosaicTrainable]:
        """A `MosaicTrainable` with these settings bound. A trial's config overrides them."""
        keywords = {"trainer_init_per_worker": trainer_init_per_worker, **settings}
        return MosaicTrainable._bind(SettingsSource.from_keywords(ComposerSettings, keywords))

    def fit(self) -> tune.Result:
        """Trains to the Trainer's `max_duration`. It starts Ray if Ray is not running.

        Raises:
            SettingsError: The replicas can never fit this Ray, or the Trainer cannot be used.
            ReplicaError: A replica raised or was lost.
        """
        init()
        problem = resources.shortfall(*resolve_resources(self._trainable._bound))
        if problem and not may_autoscale():
            raise SettingsError(problem)
        run_config = self._run_config or tune.RunConfig()
        if not run_config.callbacks:
            # Tune's own progress.csv would drop every key that comes late.
            run_config = copy.copy(run_config)
            run_config.callbacks = loggers()
        with ending_cleanly():
            result = tune.Tuner(self._trainable, run_config=run_config).fit()[0]
        if result.error is not None:
            cause = getattr(result.error, "cause", None)
            raise cause if isinstance(cause, TuneSGDError) else result.error
        return result

"""`MosaicTrainer` and `MosaicTrainable`."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Mapping
from typing import Any

import ray
from ray import tune

from tune_sgd.errors import SettingsError, TuneSGDError
from tune_sgd.pool import capacity
from tune_sgd.settings import Layer, resolve
from tune_sgd.settings.checks import CHECKS, check_flag, function_of, refuse
from tune_sgd.settings.layers import resolve_resources
from tune_sgd.trial import resources
from tune_sgd.trial.loggers import loggers
from tune_sgd.trial.trainable import PoolTrainable

_SHARED = (
    *("config", "seed", "initialization_hook", "num_workers", "num_replicas", "use_gpu", "backend"),
    *("resources_per_worker", "max_retries", "timeout_s", "start_timeout_s", "coordinator_cpus"),
    *("placement_strategy", "stop_on_divergence"),
)


def _interval(name: str, value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"[1-9]\d*(ep|ba)", value):
        raise refuse(name, value, "Give whole epochs or batches, as in '1ep' or '50ba'.")
    return value


class MosaicTrainable(PoolTrainable):
    """A Tune trainable in which each trial is a Composer Trainer on a pool of replicas.

    The trial's config holds `trainer_init_per_worker` and any other setting of `MosaicTrainer`.
    Its other keys are laid over `trainer_init_config`.
    """

    _worker_class = "tune_sgd.mosaic.worker:MosaicWorker"
    _required = ("trainer_init_per_worker",)
    _checks = {name: CHECKS[name] for name in _SHARED} | {
        "trainer_init_per_worker": function_of("config"),
        "trainer_init_config": CHECKS["config"],
        "keep_loggers": check_flag,
        "report_interval": _interval,
    }


class MosaicTrainer:
    """Trains one Composer Trainer on a pool of replicas, as a sweep of one trial.

    Args:
        trainer_init_per_worker: `f(config)`, which returns a `composer.Trainer` on each replica.
        trainer_init_config: Its `config`. Keys named under "log_keys" are in every result.
        num_workers: The number of replicas.
        use_gpu: One GPU for each replica.
        run_config: A `ray.tune.RunConfig`.
        **settings: `report_interval`, `keep_loggers`, and the settings of replicas and trials
            that docs/composer.rst lists.
    """

    def __init__(
        self,
        trainer_init_per_worker: Callable[[dict[str, Any]], Any],
        *,
        trainer_init_config: Mapping[str, Any] | None = None,
        num_workers: int | None = None,
        use_gpu: bool | None = None,
        run_config: tune.RunConfig | None = None,
        **settings: Any,
    ) -> None:
        if run_config is not None and not isinstance(run_config, tune.RunConfig):
            raise refuse("run_config", run_config, "Give a ray.tune.RunConfig.")
        named = {
            "trainer_init_config": trainer_init_config,
            "num_workers": num_workers,
            "use_gpu": use_gpu,
        }
        # With no other trial to make room for, the coordinator needs no CPU of its own.
        self._trainable = self.as_trainable(
            trainer_init_per_worker, **{"coordinator_cpus": 0, **named, **settings}
        )
        resolve(self._trainable._bound, default_seed=0, required=MosaicTrainable._required)
        self._run_config = run_config

    @staticmethod
    def as_trainable(
        trainer_init_per_worker: Callable[[dict[str, Any]], Any] | None = None, **settings: Any
    ) -> type[MosaicTrainable]:
        """A `MosaicTrainable` with these settings bound. A trial's config overrides them."""
        keywords = {"trainer_init_per_worker": trainer_init_per_worker, **settings}
        return MosaicTrainable._bind(Layer.from_keywords(keywords, MosaicTrainable._checks))

    def fit(self) -> tune.Result:
        """Trains to the Trainer's `max_duration`. It starts Ray if Ray is not running.

        Raises:
            SettingsError: The replicas can never fit this Ray, or the Trainer cannot be used.
            ReplicaError: A replica raised or was lost.
        """
        if not ray.is_initialized():
            ray.init()
        problem = resources.shortfall(*resolve_resources(self._trainable._bound))
        if problem and not capacity.may_autoscale():
            raise SettingsError(problem)
        run_config = self._run_config or tune.RunConfig()
        if not run_config.callbacks:
            # Tune's own progress.csv would drop every key that comes late.
            run_config = copy.copy(run_config)
            run_config.callbacks = loggers()
        result = tune.Tuner(self._trainable, run_config=run_config).fit()[0]
        if result.error is not None:
            cause = getattr(result.error, "cause", None)
            raise cause if isinstance(cause, TuneSGDError) else result.error
        return result

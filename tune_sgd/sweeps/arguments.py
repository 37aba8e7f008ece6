"""Checking `sweep`'s arguments, and turning its shorthands into Tune's objects."""

import inspect
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ray.tune import schedulers
from ray.tune.result import AUTO_RESULT_KEYS
from ray.tune.schedulers import TrialScheduler
from ray.tune.search import BasicVariantGenerator, Searcher

from tune_sgd.errors import SettingsError, did_you_mean, warn
from tune_sgd.patches.tune import own_trials
from tune_sgd.runners.operator.settings import OperatorSettings
from tune_sgd.settings.checks import refuse
from tune_sgd.settings.sources import NAMESPACE
from tune_sgd.trial.adaptive import AdaptiveScheduler
from tune_sgd.trial.function import as_trainable
from tune_sgd.trial.trainable import PoolTrainable
from tune_sgd.utils.metrics import implied_mode

#: Beyond any sweep's `max_iterations`. ASHA's lower rungs do not depend on it.
NO_LIMIT = 4**15
_DEFAULT_SCORES = ("train_loss", "val_loss", "val_accuracy")
_DEFAULT_FACTS = re.compile(
    r"(lr|momentum|weight_decay)(_\d+)?|time_\w+_s|samples_per_s|(train|val)_samples|train_batches"
    r"|epoch|global_step|batch_size|num_workers|seed|restarts"
)


@dataclass(frozen=True)
class Plan:
    """What one call of `sweep` asks for, as checked. `sweep` describes the fields."""

    trainable: type[PoolTrainable]
    space: dict[str, Any]
    metric: str
    mode: str
    seed: int
    num_samples: int = 1
    max_iterations: int | None = None
    scheduler: TrialScheduler | None = None
    search: Searcher | BasicVariantGenerator | None = None
    keep: int | Literal["auto"] | None = "auto"
    max_concurrent_trials: int | None = None
    force_resume: bool = False
    retries_failed: bool = False
    max_trials: int | None = None
    target: float | None = None
    initial: Sequence[dict[str, Any]] = ()
    budget: int | None = None

    @property
    def is_adaptive(self) -> bool:
        return isinstance(self.scheduler, AdaptiveScheduler)

    def meets_target(self, score: float | None) -> bool:
        if score is None or self.target is None:
            return False
        return score <= self.target if self.mode == "min" else score >= self.target

    def is_at_limit(self, iteration: int, inherited: int = 0) -> bool:
        """A trial that starts from one which is at the limit may train as long again."""
        most = self.max_iterations
        return most is not None and iteration >= most * (1 + inherited // most)


def checked_trainable(trainable: object) -> type[PoolTrainable]:
    if inspect.isfunction(trainable):
        return as_trainable(trainable)
    if not isinstance(trainable, type) or not issubclass(trainable, PoolTrainable):
        raise refuse("trainable", trainable, "Give what one of the as_trainable functions returns.")
    return trainable


def checked_goal(
    trainable: type[PoolTrainable], space: Mapping[str, Any], metric: str, mode: str | None
) -> tuple[str, str]:
    if not isinstance(metric, str) or not metric:
        raise refuse("metric", metric, "Give the name of a result's key, such as 'val_loss'.")
    given = {*space, *(space.get(NAMESPACE) or ())}
    given |= {name for name, value in trainable._bound.values.items() if value is not None}
    # Only the default operator's keys are known before a trial has run.
    is_default = trainable._settings_class is OperatorSettings and not any(
        "step" in vars(kind) for kind in trainable.__mro__[: trainable.__mro__.index(PoolTrainable)]
    )
    is_known = metric in (*_DEFAULT_SCORES, *AUTO_RESULT_KEYS) or _DEFAULT_FACTS.fullmatch(metric)
    if is_default and "training_operator_cls" not in given and not is_known:
        raise unknown_metric(metric, _DEFAULT_SCORES)
    chosen = implied_mode(metric) if mode is None else mode
    if chosen is None:
        raise SettingsError(
            f"The name {metric!r} does not tell whether lower or higher is better. Check its "
            "spelling, or give mode='min' or mode='max'."
        )
    if chosen not in ("min", "max"):
        raise refuse("mode", mode, f"Give 'min' or 'max', for the best {metric!r}.")
    return metric, chosen


def unknown_metric(metric: str, names: Iterable[str]) -> SettingsError:
    known = [name for name in names if name != metric]
    guess = did_you_mean(metric, known)
    return SettingsError(
        f"The results have no metric {metric!r}.{guess} They have: {', '.join(known)}."
    )


def checked_scheduler(scheduler: object, metric: str, mode: str) -> TrialScheduler | None:
    if scheduler is None:
        return None
    if isinstance(scheduler, str) and scheduler.lower() == "asha":
        return schedulers.ASHAScheduler(metric=metric, mode=mode, max_t=NO_LIMIT)
    if isinstance(scheduler, AdaptiveScheduler):
        raise SettingsError("An AdaptiveScheduler is for Tuner. Give sweep a budget in its place.")
    if not isinstance(scheduler, TrialScheduler):
        raise refuse("scheduler", scheduler, "Give 'asha', or an instance of a Tune scheduler.")
    if own_trials.set_goal(scheduler, metric, mode) not in (None, mode):
        raise SettingsError(
            f"The sweep has mode={mode!r} for {metric!r}, and its scheduler has the opposite, so "
            "it would stop the best trials. Make them agree."
        )
    # For any scheduler that pauses. The one that changes resources refuses to reuse actors.
    if not isinstance(scheduler, schedulers.ResourceChangingScheduler):
        scheduler.keeps_replicas_warm = True  # type: ignore[attr-defined]
    return scheduler


def iteration_limit(scheduler: TrialScheduler | None, max_iterations: int | None) -> int | None:
    """ASHA's `max_t` is a limit too, so that a larger one later trains on."""
    is_asha = isinstance(scheduler, schedulers.ASHAScheduler)
    max_t = own_trials.most_iterations(scheduler) if is_asha else None
    if max_t is None or max_t == NO_LIMIT:
        return max_iterations
    if max_iterations is not None and max_iterations > max_t:
        warn(f"Trials end at the scheduler's max_t={max_t}, before max_iterations. Raise it.")
    return int(min(max_t, max_iterations or max_t))


def checked_search(search: object, seed: int) -> Searcher | BasicVariantGenerator | None:
    if isinstance(search, str) and search.lower() == "optuna":
        try:
            import optuna
        except ImportError:
            raise refuse("search", search, "Run pip install 'tune_sgd[optuna]'.") from None
        from tune_sgd.sweeps.optuna_search import OptunaSearch

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        return OptunaSearch(seed=seed % 2**32)
    if not isinstance(search, Searcher | BasicVariantGenerator | None):
        raise refuse(
            "search", search, "Give 'adaptive', 'optuna', or an instance of a Tune searcher."
        )
    return search


def is_adaptive(search: object, scheduler: object, budget: int | None, num_samples: int) -> bool:
    """Raises if the arguments ask for adaptive search and for another at once."""
    is_named = isinstance(search, str) and search.lower() == "adaptive"
    if budget is None and not is_named:
        return False
    others = {"scheduler": scheduler, "search": None if is_named else search}
    others["num_samples"] = None if budget is None or num_samples == 1 else num_samples
    if given := [name for name, value in others.items() if value is not None]:
        raise SettingsError(
            f"A search by budget chooses, pauses and stops its trials itself. Leave out "
            f"{' and '.join(given)}. max_trials limits how many it starts."
        )
    return True


def check_that_trials_end(trainable: type[PoolTrainable], scheduler: object) -> None:
    """For a sweep with no limit of its own. `scheduler` is as the user gave it."""
    if trainable._settings_class is OperatorSettings and not own_trials.has_limit(scheduler):
        raise SettingsError("These trials would never end. Give max_iterations.")

"""`AdaptiveScheduler`: Tune's scheduler and searcher around an `AdaptiveSearch`."""

import math
import pickle
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ray import cloudpickle
from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from tune_sgd.errors import SettingsError
from tune_sgd.search.adaptive import NEW, AdaptiveSearch
from tune_sgd.settings import checks
from tune_sgd.utils.metrics import CANNOT_PAUSE, implied_mode, score_of

#: By the clock, the leader goes on when this much more time than it needs is left, and this part
#: of the whole, for the jobs that are before it.
_MARGIN = 1.25
_SPARE = 0.1
#: About what an iteration's report and checkpoint add.
_SAVE_S = 0.05
_SET_UP = (
    "Give Tune search_alg=scheduler.searcher beside an AdaptiveScheduler, with a metric, a space "
    "and num_samples=-1."
)


class AdaptiveScheduler(FIFOScheduler):
    """Search by budget under `Tuner` or `tune.run`. Give Tune its `searcher` too.

    Args:
        time_budget_s: The same as Tune's, so that the leader is trained to its end in time.
        options: The keywords of `AdaptiveSearch`. The space, the metric and the mode are Tune's.
    """

    keeps_replicas_warm = True
    pauses_if_exact = True

    def __init__(self, *, time_budget_s: float | None = None, **options: Any) -> None:
        super().__init__()
        #: For Tune's `search_alg`.
        self.searcher: Searcher = _AdaptiveSearcher(self)
        self.options = options
        self.search: AdaptiveSearch | None = None
        self.mode: str | None = None
        self.max_concurrent: int | None = None
        self._time_budget_s = time_budget_s and checks.positive("time_budget_s", time_budget_s)
        #: The trials that Tune has, and that have not ended.
        self._held: dict[str, Trial] = {}
        self._seconds: dict[str, float] = {}

    def begin(self, space: Mapping[str, Any], metric: str, mode: str) -> AdaptiveSearch:
        super().set_search_properties(metric, mode)
        self.mode = mode
        self._began_at = time.monotonic()
        self.search = AdaptiveSearch(space, mode, **self.options)
        return self.search

    def has_room(self) -> bool:
        """A job is chosen only when none is queued, so that the search knows as much as it can."""
        statuses = [trial.status for trial in self._held.values()]
        is_full = statuses.count(Trial.RUNNING) >= (self.max_concurrent or math.inf)
        return Trial.PENDING not in statuses and not is_full

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        if self.search is None or (metric and spec.get("num_samples") == 1):
            raise SettingsError(_SET_UP)
        return True

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        if not trial.is_finished():
            self._held[trial.trial_id] = trial

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> str:
        search = self._begun()
        # A trial that a command has added is none of the search's.
        if not self._tell(trial, result):
            return self.CONTINUE
        if search.go_on(trial.trial_id, can_pause=not result.get(CANNOT_PAUSE)):
            return self.CONTINUE
        return self.PAUSE if search.is_paused(trial.trial_id) else self.STOP

    def on_trial_complete(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> None:
        self._held.pop(trial.trial_id, None)
        if self._tell(trial, result):
            self._begun().end(trial.trial_id)

    def on_trial_remove(self, tune_controller: Any, trial: Trial) -> None:
        self._held.pop(trial.trial_id, None)

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        search = self._begun()
        self._held = {name: each for name, each in self._held.items() if not each.is_finished()}
        paused = {name: each for name, each in self._held.items() if each.status == Trial.PAUSED}
        is_finished = search.is_finished
        for name, trial in paused.items():
            if is_finished or not search.is_paused(name):
                tune_controller.stop_trial(trial)
        if self.has_room() and (name := search.up_next or "") in paused:
            search.ask()
            return paused[name]
        return next((t for t in self._held.values() if t.status == Trial.PENDING), None)

    def debug_string(self) -> str:
        return "Using tune_sgd's adaptive search."

    def _begun(self) -> AdaptiveSearch:
        if self.search is None:
            raise SettingsError(_SET_UP)
        return self.search

    def _tell(self, trial: Trial, result: dict[str, Any]) -> bool:
        """Returns whether the trial is one of the search's."""
        search = self._begun()
        if trial.trial_id not in search:
            return False
        if iteration := result.get("training_iteration"):
            search.tell(trial.trial_id, iteration, value_of(result, str(self.metric)))
            # An iteration's whole time may include a start and the check, which do not repeat.
            own_s = result.get("time_train_s", 0) + result.get("time_val_s", 0)
            self._seconds[trial.trial_id] = (own_s or result["time_this_iter_s"]) + _SAVE_S
        if self._time_budget_s:
            left_s = (1 - _SPARE) * self._time_budget_s - (time.monotonic() - self._began_at)
            search.hurry(left_s / _MARGIN, self._seconds)
        return True


class _AdaptiveSearcher(Searcher):
    def __init__(self, scheduler: AdaptiveScheduler) -> None:
        super().__init__()
        self._scheduler = scheduler

    @property
    def metric(self) -> Any:
        return self._scheduler.metric

    @property
    def mode(self) -> Any:
        return self._scheduler.mode

    def set_search_properties(
        self, metric: str | None, mode: str | None, config: dict[str, Any], **spec: Any
    ) -> bool:
        if not metric or not (mode := mode or implied_mode(metric)):
            raise SettingsError("An AdaptiveScheduler needs Tune's metric and mode. Give both.")
        self._scheduler.begin(config, metric, mode)
        return True

    def set_max_concurrency(self, max_concurrent: int) -> bool:
        """Tune's own limiter would count the paused trials."""
        self._scheduler.max_concurrent = max_concurrent
        return True

    def suggest(self, trial_id: str) -> Any:
        search = self._scheduler._begun()
        if search.is_finished:
            return Searcher.FINISHED
        is_due = self._scheduler.has_room() and search.up_next == NEW
        job = search.ask(trial_id) if is_due else None
        return job and job.config

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """Only a searcher is told whether an error is a trial's last."""
        if error:
            self._scheduler._begun().end(trial_id, has_failed=True)

    def save(self, checkpoint_path: str) -> None:
        Path(checkpoint_path).write_bytes(cloudpickle.dumps(self._scheduler.search))

    def restore(self, checkpoint_path: str) -> None:
        self._scheduler.search = pickle.loads(Path(checkpoint_path).read_bytes())


def value_of(result: Mapping[str, Any], metric: str) -> float | None:
    """A result as `AdaptiveSearch.tell` takes it."""
    return math.nan if result.get("diverged") else score_of(result, metric)

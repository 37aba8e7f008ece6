"""Following a running sweep: the stopper and the callback that keep its ledger."""

import json
import os
import pickle
from pathlib import Path
from typing import Any

from ray.tune import Callback, Stopper
from ray.tune.experiment import Trial
from ray.tune.utils import flatten_dict

from tune_sgd.errors import SettingsError
from tune_sgd.patches.tune.own_trials import offered_checkpoints
from tune_sgd.runners.function.settings import NO_METRIC, UNREPORTED
from tune_sgd.storage import history
from tune_sgd.storage.ledger import End
from tune_sgd.sweeps.progress import Progress
from tune_sgd.sweeps.retention import Retention
from tune_sgd.sweeps.store import Store, config_fields


class Limit(Stopper):
    """Stops trials at `max_iterations`. It alone sees a result before Tune sets its "done"."""

    def __init__(self, max_iterations: int | None) -> None:
        #: Named as in Tune's own stopper, where a growing trial's limit is looked for.
        self._max_iter = max_iterations
        self.ends: dict[str, End] = {}

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        if result.get("done"):
            self.ends[trial_id] = "done"
        elif self._max_iter is not None and result["training_iteration"] >= self._max_iter:
            self.ends[trial_id] = "limit"
        return trial_id in self.ends

    def stop_all(self) -> bool:
        return False


class Recorder(Callback):
    def __init__(
        self, store: Store, limit: Limit, scheduler: Any, retention: Retention, progress: Progress
    ) -> None:
        self._store, self._ends, self._scheduler = store, limit.ends, scheduler
        self._retention, self._progress = retention, progress
        #: The trials whose latest result has no checkpoint yet.
        self._unsaved: set[str] = set()
        self._live: set[Trial] = set()
        #: The first trial's error, and whether the sweep's metric has proved not to exist.
        self.first_error: BaseException | None = None
        self.lacks_metric = False

    def on_trial_start(self, iteration: int, trials: Any, trial: Trial, **_: Any) -> None:
        # A clone now holds other weights than its last result was of.
        self._unsaved.discard(trial.trial_id)
        self._live.add(trial)

    def on_trial_result(
        self, iteration: int, trials: Any, trial: Trial, result: dict[str, Any], **_: Any
    ) -> None:
        metric = self._store.ledger.about["arguments"]["metric"]
        if metric in result.get(UNREPORTED, ()) and not self._store.ledger.has_results:
            self.lacks_metric = True
            raise SettingsError(f"No result has {metric}.")
        self._unsaved.add(trial.trial_id)
        self._progress.add_iteration(trial.trial_id, result["time_this_iter_s"])
        if result.get("done"):
            self._ends.setdefault(trial.trial_id, "stopped")

    def on_checkpoint(
        self, iteration: int, trials: Any, trial: Trial, checkpoint: Any, **_: Any
    ) -> None:
        origin = json.loads(Path(checkpoint.path, history.ORIGIN_FILE).read_text()) or {}
        if origin.get("iteration") != trial.last_result.get("training_iteration"):
            # As at the end of a time budget, which saves an iteration that Tune never hears of.
            return
        record = self._store.ledger.trials[trial.trial_id]
        is_mutated = history.encode(trial.config) != record.config
        self._store.add(
            "saved",
            id=record.id,
            checkpoint=os.path.basename(checkpoint.path),
            result=_numbers(trial.last_result),
            is_new=record.id in self._unsaved,
            end=self._ends.get(record.id),
            **config_fields(trial.config) if is_mutated else {},
        )
        self._unsaved.discard(record.id)
        self._retention.add(self._store.ledger.events[-1])
        self._progress.show_best(self._retention.best)

    def on_trial_save(self, iteration: int, trials: Any, trial: Trial, **_: Any) -> None:
        needed = [*offered_checkpoints(self._scheduler), *(each.checkpoint for each in self._live)]
        self._retention.prune(each.path for each in needed if each)

    def on_trial_complete(self, iteration: int, trials: Any, trial: Trial, **_: Any) -> None:
        self._end(trial, self._ends.get(trial.trial_id, "stopped"))

    def on_trial_error(self, iteration: int, trials: Any, trial: Trial, **_: Any) -> None:
        error = _error_of(trial)
        self.first_error = self.first_error or error
        self._end(trial, "failed", error=f"{type(error).__name__}: {error}")
        if NO_METRIC in str(error) and not self._store.ledger.has_results:
            self.lacks_metric = True
            raise error

    def _end(self, trial: Trial, end: End, **fields: Any) -> None:
        self._live.discard(trial)
        record = self._store.ledger.trials[trial.trial_id]
        if record.end != end:
            self._store.add("ended", id=record.id, end=end, **fields)
        self._progress.show_end(record)


def _numbers(result: dict[str, Any]) -> dict[str, Any]:
    flat = flatten_dict({key: value for key, value in result.items() if key != "config"})
    return {k: v for k, v in flat.items() if isinstance(v, int | float) and k != "done"}


def _error_of(trial: Trial) -> BaseException:
    """As the coordinator raised it, without the errors that Ray wraps around it."""
    if not trial.pickled_error_file:
        return RuntimeError(Path(str(trial.error_file)).read_text())
    error: BaseException = pickle.loads(Path(trial.pickled_error_file).read_bytes())
    while isinstance(cause := getattr(error, "cause", None), BaseException):
        error = cause
    return error

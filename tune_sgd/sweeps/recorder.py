"""The stopper and the callback that tell the study what Tune's trials do."""

import json
import pickle
from pathlib import Path
from typing import Any

from ray.tune import Callback, Checkpoint, Stopper
from ray.tune.experiment import Trial
from ray.tune.utils import flatten_dict

from tune_sgd.errors import RefusedError, ReplicaMemoryError, SettingsError
from tune_sgd.patches.tune.memory import was_killed
from tune_sgd.patches.tune.own_trials import drop_running_means, offered_checkpoints
from tune_sgd.storage import history
from tune_sgd.storage.heartbeat import Heartbeat
from tune_sgd.sweeps import messages
from tune_sgd.sweeps.progress import Progress
from tune_sgd.sweeps.study import Study
from tune_sgd.utils import memory
from tune_sgd.utils.metrics import NO_METRIC, UNREPORTED


class Limit(Stopper):
    """Ends trials when the study says so. Only a stopper sees a result before Tune sets "done"."""

    def __init__(self, study: Study, live: dict[str, Trial]) -> None:
        self._study = study
        self._live = live

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        self._study.read_commands()
        return self._study.tell(messages.Reported(trial_id, result))

    def stop_all(self) -> bool:
        running = (name for name, trial in self._live.items() if trial.status == Trial.RUNNING)
        return self._study.should_stop(running)

    def __getstate__(self) -> dict[str, Any]:
        """Tune pickles its stopper into each snapshot, which `sweep` never restores."""
        return {}


class Recorder(Callback):
    """Passes Tune's events on to the study, and to the progress bar."""

    def __init__(
        self, study: Study, live: dict[str, Trial], progress: Progress, heartbeat: Heartbeat
    ) -> None:
        self._study = study
        self._live = live
        self._progress = progress
        self._heartbeat = heartbeat
        self._completed: list[Trial] = []
        #: The first trial's error, and whether the sweep's metric has proved not to exist.
        self.first_error: BaseException | None = None
        self.lacks_metric = False
        self.refusal: RefusedError | None = None

    def on_step_end(self, iteration: int, trials: list[Trial], **_: Any) -> None:
        # Not as it completes, since Tune takes in its last result after that.
        for trial in [each for each in self._completed if each.is_finished()]:
            self._completed.remove(trial)
            drop_running_means(trial)
        self._study.read_commands()
        running = [trial for trial in self._live.values() if trial.status == Trial.RUNNING]
        self._heartbeat.beat({each.trial_id: each.last_result.get("hostname") for each in running})

    def on_trial_start(self, iteration: int, trials: list[Trial], trial: Trial, **_: Any) -> None:
        self._study.tell(messages.Started(trial.trial_id))

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **_: Any
    ) -> None:
        metric = self._study.plan.metric
        if metric in result.get(UNREPORTED, ()) and not self._study.ledger.has_results:
            self.lacks_metric = True
            raise SettingsError(f"No result has {metric}.")
        self._study.tell(messages.Judged(trial.trial_id, flatten_dict(result)))
        self._progress.add_iteration(trial.trial_id, result["time_this_iter_s"])

    def on_checkpoint(
        self, iteration: int, trials: list[Trial], trial: Trial, checkpoint: Checkpoint, **_: Any
    ) -> None:
        folder = Path(checkpoint.path)
        origin = json.loads((folder / history.ORIGIN_FILE).read_text()) or {}
        # The end of a time budget saves an iteration that Tune never hears of.
        if origin.get("iteration") == trial.last_result.get("training_iteration"):
            result = flatten_dict({k: v for k, v in trial.last_result.items() if k != "config"})
            self._study.tell(messages.Saved(trial.trial_id, folder.name, result, trial.config))
            self._progress.show_best(self._study.retention.best)

    def on_trial_save(self, iteration: int, trials: list[Trial], trial: Trial, **_: Any) -> None:
        in_use = [each.checkpoint for each in self._live.values()]
        in_use += offered_checkpoints(self._study.plan.scheduler)
        self._study.tell(messages.InUse([each.path for each in in_use if each]))

    def on_trial_complete(
        self, iteration: int, trials: list[Trial], trial: Trial, **_: Any
    ) -> None:
        self._completed.append(trial)
        self._progress.show_end(self._study.ledger.trials[trial.trial_id], self._study.total)

    def on_trial_recover(self, iteration: int, trials: list[Trial], trial: Trial, **_: Any) -> None:
        """A finding of the check ends the sweep, and fails no trial."""
        if trial.error_file and isinstance(error := _error_of(trial), RefusedError):
            self.refusal = error
            raise error

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **_: Any) -> None:
        self.on_trial_recover(iteration, trials, trial)
        error = _error_of(trial)
        self.first_error = self.first_error or error
        self._study.tell(messages.Ended(trial.trial_id, error=f"{type(error).__name__}: {error}"))
        self.on_trial_complete(iteration, trials, trial)
        if NO_METRIC in str(error) and not self._study.ledger.has_results:
            self.lacks_metric = True
            raise error


def _error_of(trial: Trial) -> BaseException:
    """A trial's error as the coordinator raised it, without those that Ray wraps around it."""
    if was_killed(trial):
        return ReplicaMemoryError(memory.explained("Its process was killed for that."))
    if not trial.pickled_error_file:
        return RuntimeError(Path(str(trial.error_file)).read_text())
    error: BaseException = pickle.loads(Path(trial.pickled_error_file).read_bytes())
    while isinstance(cause := getattr(error, "cause", None), BaseException):
        error = cause
    return error

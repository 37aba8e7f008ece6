"""`Replay`: a scheduler that changes each trial's config at iterations that are known before."""

from collections.abc import Callable
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler

from tune_sgd.search.space import Config
from tune_sgd.storage.ledger import TrialRecord

#: For each count of iterations done at which the config changes, the config from there on.
Schedule = dict[int, Config]


class Replay(FIFOScheduler):
    """A trial pauses at each change, and goes on from its checkpoint as a clone would."""

    keeps_replicas_warm = True

    def __init__(
        self, schedules: dict[str, Schedule], record_of: Callable[[str], TrialRecord]
    ) -> None:
        """`schedules` is by the name of the command that has added the trial."""
        super().__init__()
        self._schedules = schedules
        self._record_of = record_of

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        self._configure(trial)

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> str:
        return self.PAUSE if result["training_iteration"] in self._of(trial) else self.CONTINUE

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        trial = super().choose_trial_to_run(tune_controller)
        if trial is not None and trial.status == Trial.PAUSED:
            self._configure(trial)
        return trial

    def _of(self, trial: Trial) -> Schedule:
        return self._schedules.get(self._record_of(trial.trial_id).command or "", {})

    def _configure(self, trial: Trial) -> None:
        schedule = self._of(trial)
        done = self._record_of(trial.trial_id).iteration
        if schedule:
            trial.set_config(schedule[max(start for start in schedule if start <= done)])

"""`TrialQueue`: Tune's search algorithm under `sweep`, which asks the study for each trial."""

from collections.abc import Callable
from typing import Any

from ray.tune import CheckpointConfig
from ray.tune.experiment import Experiment, Trial
from ray.tune.search import BasicVariantGenerator, Searcher

from tune_sgd.patches.tune import own_trials
from tune_sgd.sweeps.messages import Ended
from tune_sgd.sweeps.study import Study

#: Fewer than Tune takes, so that it still asks for a trial when a command has added one.
_MOST_QUEUED = 128


class TrialQueue(BasicVariantGenerator):
    """Subclasses `BasicVariantGenerator` because Tune allows any other only one pending trial."""

    def __init__(self, study: Study) -> None:
        super().__init__()
        self._study = study
        #: By id, the trials that Tune has and that have not ended.
        self.live: dict[str, Trial] = {}

    @property
    def metric(self) -> str:
        """Tune refuses a result that lacks it."""
        return self._study.plan.metric

    @property
    def searcher(self) -> Searcher | None:
        """BOHB's scheduler talks to the searcher directly."""
        return self._study.configs.searcher

    @property
    def total_samples(self) -> int:
        return self._study.total

    def add_configurations(self, experiments: list[Experiment]) -> None:  # type: ignore[override]
        (self._experiment,) = experiments
        self._study.configs.experiment = self._experiment

    def next_trial(self) -> Trial | None:
        statuses = [trial.status for trial in self.live.values()]
        if statuses.count(Trial.PENDING) >= _MOST_QUEUED and not self._study.has_added_config:
            return None
        # Other schedulers resume a paused trial whenever they like, so it keeps its place.
        paused = statuses.count(Trial.PAUSED) * self._study.plan.is_adaptive
        job = None if self.is_finished() else self._study.ask(Trial.PENDING not in statuses, paused)
        if job is None:
            return None
        trial = Trial(
            self._experiment.run_identifier,
            config=job.config,
            trial_id=job.trial_id,
            storage=self._experiment.storage,
            experiment_tag=job.trial_id.rpartition("_")[2],
            checkpoint_config=CheckpointConfig(checkpoint_frequency=1),
            max_failures=self._experiment.spec["max_failures"],
        )
        own_trials.put_in_folder(trial, job.trial_id)
        if job.checkpoint is not None:
            own_trials.go_on_from(trial, job.checkpoint, job.result)
        self.live[job.trial_id] = trial
        return trial

    def choose_trial(self, choose: Callable[[Any], Trial | None], controller: Any) -> Trial | None:
        """Stands in for the scheduler's `choose_trial_to_run`, so that commands come first."""
        records = self._study.ledger.trials
        for name, trial in [*self.live.items()]:
            if records[name].is_told_to_stop and trial.status in (Trial.PENDING, Trial.PAUSED):
                own_trials.withdraw(controller, trial)
        added = (trial for name, trial in self.live.items() if records[name].command)
        return next((t for t in added if t.status == Trial.PENDING), None) or choose(controller)

    def is_finished(self) -> bool:
        return not self._study.has_more or super().is_finished()

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        self.live.pop(trial_id, None)
        # Only the recorder gets to see an error's text, so it tells of those.
        if not error:
            self._study.tell(Ended(trial_id, result))

    def save_to_dir(self, *args: Any, **kwargs: Any) -> None:
        """Saves nothing, since the ledger has all that a later call needs."""

"""`TrialQueue`: gives Tune the trials that go on from an earlier call, and then new ones."""

import collections
from typing import Any

from ray.tune import CheckpointConfig
from ray.tune.experiment import Trial
from ray.tune.search import BasicVariantGenerator

from tune_sgd.patches.tune import own_trials
from tune_sgd.storage.ledger import TrialRecord
from tune_sgd.sweeps.configs import Configs
from tune_sgd.sweeps.store import Store, config_fields, config_of
from tune_sgd.utils.seeding import derive_seed


class TrialQueue(BasicVariantGenerator):
    """Of this class, since Tune starts the trials of any other search one at a time."""

    def __init__(
        self,
        store: Store,
        configs: Configs,
        unfinished: list[TrialRecord],
        num_samples: int,
        most_at_once: int | None,
    ) -> None:
        super().__init__()
        self._store, self._configs, self._num_samples = store, configs, num_samples
        self._unfinished = collections.deque(unfinished)
        self._most_at_once = most_at_once
        self._live: dict[str, Trial] = {}
        #: The trials whose end the searcher heard of in an earlier call.
        self._told = {trial.id for trial in unfinished if trial.has_ended}
        arguments = store.ledger.about["arguments"]
        self._metric = arguments["metric"]
        # A trial's seed follows from its id, so this makes the seeds repeat.
        self._prefix = f"{derive_seed('trials', arguments['seed']) % 16**5:05x}"

    @property
    def searcher(self) -> Any:
        """BOHB's scheduler talks to it."""
        return self._configs.searcher

    @property
    def total_samples(self) -> int:
        return self._configs.total

    def add_configurations(self, experiments: Any) -> None:
        (self._experiment,) = experiments
        self._configs.begin(self._experiment)

    def next_trial(self) -> Trial | None:
        if self.is_finished() or len(self._live) == self._most_at_once:
            return None
        if self._unfinished:
            record = self._unfinished.popleft()
            self._store.rewind(record)
            return self._trial(record, config_of(record))
        if self._configs.learns and any(t.status == Trial.PENDING for t in self._live.values()):
            return None
        trials = self._store.ledger.trials
        try:
            config = self._configs.next(trial_id := f"{self._prefix}_{len(trials):05d}")
        except StopIteration:
            self._store.add("exhausted", num_samples=self._num_samples)
            return None
        if config is None:
            return None
        self._store.add("trial", id=trial_id, **config_fields(config))
        return self._trial(trials[trial_id], config)

    def is_finished(self) -> bool:
        return self._is_used_up or super().is_finished()

    @property
    def has_run_all(self) -> bool:
        return self._is_used_up and not self._live

    @property
    def _is_used_up(self) -> bool:
        return not (self._unfinished or lacks_trials(self._store, self._configs, self._num_samples))

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        if self.searcher is not None and trial_id not in self._told:
            self.searcher.on_trial_result(trial_id, result)

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        self._live.pop(trial_id, None)
        if self.searcher is not None and trial_id not in self._told:
            self.searcher.on_trial_complete(trial_id, result=result, error=error)

    def save_to_dir(self, *args: Any, **kwargs: Any) -> None:
        """The ledger has it all."""

    def _trial(self, record: TrialRecord, config: dict[str, Any]) -> Trial:
        experiment = self._experiment
        trial = Trial(
            experiment.run_identifier,
            config=config,
            trial_id=record.id,
            storage=experiment.storage,
            experiment_tag=record.id.rpartition("_")[2],
            checkpoint_config=CheckpointConfig(checkpoint_frequency=1),
            max_failures=experiment.spec["max_failures"],
        )
        own_trials.put_in_folder(trial, record.id)
        if record.checkpoint is not None:
            checkpoint = self._store.path / record.id / record.checkpoint
            own_trials.go_on_from(trial, checkpoint, dict(record.result))
        self._live[record.id] = trial
        return trial


def lacks_trials(store: Store, configs: Configs, num_samples: int) -> bool:
    return len(store.ledger.trials) < configs.total and store.ledger.exhausted_at < num_samples

"""`Study`: all of a sweep's policy, and the only writer of its ledger. It starts no process."""

import collections
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tune_sgd.errors import SettingsError
from tune_sgd.search.space import Config
from tune_sgd.storage import history, ledger
from tune_sgd.storage.ledger import OPEN_ENDS, End, TrialRecord
from tune_sgd.storage.retention import Retention
from tune_sgd.storage.store import Store
from tune_sgd.sweeps import identity, messages, resuming
from tune_sgd.sweeps.arguments import Plan
from tune_sgd.sweeps.configs import config_fields, config_of, configs_for
from tune_sgd.utils.seeding import derive_seed


class Job(NamedTuple):
    """A trial for the executor to run, from its beginning or from a checkpoint and its result."""

    trial_id: str
    config: Config
    checkpoint: Path | None
    result: dict[str, Any]


@dataclass
class _LiveTrial:
    informs_searcher: bool
    #: How the trial ends, once that is decided.
    end: End | None = None
    has_unsaved_result: bool = False
    is_told_to_stop: bool = False


class Study:
    """Begins a sweep in `store`, or goes on with the one that is there.

    An executor asks for trials to run, and tells what becomes of them. Commands may come between.
    """

    def __init__(self, store: Store, plan: Plan) -> None:
        self.plan = plan
        self.path = store.path
        self._store = store
        about = identity.about(plan)
        if store.ledger.has_results:
            identity.check_same(store.ledger.about, about, plan.force_resume, store.path)
            about |= identity.check_files(store.ledger, plan.force_resume, store.path)
        else:
            store.clear()
        self.retention = Retention(store, plan.metric, plan.mode, plan.keep)
        if about != store.ledger.about or self.retention.keep != store.ledger.keep:
            store.add("sweep", format=ledger.FORMAT_VERSION, about=about, keep=self.retention.keep)
        self.ledger = store.ledger
        self.configs = configs_for(plan, store)
        #: The trials in the ledger that have yet to be handed out, and those that have been.
        self._waiting: collections.deque[TrialRecord] = collections.deque()
        self._live: dict[str, _LiveTrial] = {}
        #: After `StopSweep`, the trials whose current iteration is waited for.
        self._awaited: set[str] | None = None
        reopened = [*resuming.reopened(store.ledger, store.path, plan)]
        for trial, end in reopened:
            if end is not None:
                self._record_end(trial, end)
        self._begin(trial for trial, end in reopened if end is None)

    def ask(self, has_room: bool = True, paused: int = 0) -> Job | None:
        """The next trial to run, or None if none should start now.

        Without room the trial would only queue, so a searcher is left to learn more first.
        So many `paused` trials do not count against `max_concurrent_trials`.
        """
        if not self.has_more or len(self._live) - paused == self.plan.max_concurrent_trials:
            return None
        if self._waiting:
            trial = self._waiting.popleft()
            self._store.rewind(trial)
            return self._hand_out(trial, config_of(trial))
        return self._draw(has_room)

    def tell(self, news: messages.News) -> bool:
        """Takes the executor's news. Returns whether the trial that it is about is to end."""
        if isinstance(news, messages.InUse):
            self.retention.prune(news.paths)
            return False
        trial = self.ledger.trials[news.trial_id]
        # Tune reports an error in stopping a trial after that trial's end.
        live = self._live.get(trial.id) or _LiveTrial(informs_searcher=False)
        match news:
            case messages.Started():
                # A clone now holds other weights than its last result was of.
                live.has_unsaved_result = False
            case messages.Reported():
                live.end = self._end_at(news.result, live) or live.end
            case messages.Judged():
                live.has_unsaved_result = True
                if news.result.get("done"):
                    live.end = live.end or "stopped"
                elif live.informs_searcher:
                    self.configs.tell_result(trial.id, news.result)
            case messages.Saved():
                self._record_save(trial, live, news)
            case messages.Ended():
                self._live.pop(trial.id, None)
                if live.informs_searcher:
                    self.configs.tell_end(trial.id, news.result, news.error is not None)
                end = "failed" if news.error else live.end
                self._record_end(trial, end or self._usual_end(trial), news.error)
        return live.end is not None

    def command(self, command: messages.Command) -> None:
        match command:
            case messages.StopTrial():
                self._stop_trial(command.trial_id)
            case messages.StopSweep():
                self._awaited = set(self._live)
            case messages.AddConfig():
                config = self.configs.completed(command.config)
                place = sum(trial.is_added for trial in self._waiting)
                self._waiting.insert(place, self._record_trial(config, added=True))

    def close(self) -> None:
        """Leaves the folder as the next call will go on from it."""
        for trial in self.ledger.trials.values():
            if trial.end is None:
                self._store.rewind(trial)
        self.retention.prune()

    @property
    def has_more(self) -> bool:
        """Whether `ask` may yet give a trial."""
        return self._awaited is None and (bool(self._waiting) or self._can_draw())

    @property
    def was_interrupted(self) -> bool:
        """Whether an executor that returns now leaves work undone, without being told to stop."""
        return self._awaited is None and (self.has_more or bool(self._live))

    @property
    def total(self) -> int:
        """How many trials the sweep has when it is finished."""
        return len(self.ledger.trials) + max(0, self.configs.total - self.ledger.drawn)

    @property
    def done(self) -> int:
        """How many trials will not run again in this call."""
        return len(self.ledger.trials) - len(self._waiting) - len(self._live)

    def should_stop(self, running: Iterable[str]) -> bool:
        """Whether a `StopSweep` is due. It waits only for trials that are `running`, not paused."""
        if self._awaited:
            self._awaited.intersection_update(running)
        return self._awaited == set()

    def _begin(self, reopened: Iterable[TrialRecord]) -> None:
        """Queues the initial configs that have not run, and then the trials that go on."""
        reopened = list(reopened)
        for given in self.configs.initial():
            config = self.configs.completed(given)
            self._waiting.append(self._record_trial(config, added=True, initial=True))
        for trial in reopened:
            self._record_end(trial, None)
            self._waiting.append(trial)

    def _draw(self, has_room: bool) -> Job | None:
        if (self.configs.searcher is not None or self.plan.target is not None) and not has_room:
            return None
        try:
            config = self.configs.next(self._next_id())
        except StopIteration:
            self._store.add("exhausted", num_samples=self.plan.num_samples)
            return None
        return None if config is None else self._hand_out(self._record_trial(config), config)

    def _can_draw(self) -> bool:
        lacks_configs = self.ledger.drawn < self.configs.total and not self._has_met_target()
        return lacks_configs and self.ledger.exhausted_at < self.plan.num_samples

    def _has_met_target(self) -> bool:
        return self.plan.target is not None and self.plan.meets_target(self.retention.best)

    def _usual_end(self, trial: TrialRecord) -> End:
        """Of a trial that the scheduler has ended."""
        return "stopped"

    def _next_id(self) -> str:
        # A trial's seed follows from its id, so this makes the seeds repeat.
        prefix = derive_seed("trials", self.plan.seed) % 16**5
        return f"{prefix:05x}_{len(self.ledger.trials):05d}"

    def _hand_out(self, trial: TrialRecord, config: Config) -> Job:
        self._live[trial.id] = _LiveTrial(trial.informs_searcher)
        checkpoint = self.path / trial.id / trial.checkpoint if trial.checkpoint else None
        return Job(trial.id, config, checkpoint, dict(trial.result))

    def _end_at(self, result: dict[str, Any], live: _LiveTrial) -> End | None:
        if result.get("done"):
            return "done"
        if live.is_told_to_stop:
            return "stopped"
        return "limit" if self.plan.is_at_limit(result["training_iteration"]) else None

    def _stop_trial(self, trial_id: str) -> None:
        trial = self.ledger.trials.get(trial_id)
        if trial is None:
            raise SettingsError(f"The sweep in {self.path} has no trial {trial_id!r}.")
        if trial_id in self._live:
            self._live[trial_id].is_told_to_stop = True
        elif trial.end in OPEN_ENDS:
            if trial in self._waiting:
                self._waiting.remove(trial)
            if trial.informs_searcher:
                self.configs.tell_end(trial_id, trial.result or None, has_failed=False)
            self._store.rewind(trial)
            self._record_end(trial, "stopped")

    def _record_trial(self, config: Config, **fields: bool) -> TrialRecord:
        trial_id = self._next_id()
        self._store.add("trial", id=trial_id, **config_fields(config), **fields)
        return self.ledger.trials[trial_id]

    def _record_save(self, trial: TrialRecord, live: _LiveTrial, saved: messages.Saved) -> None:
        is_mutated = history.encode(saved.config) != trial.config
        numbers = {k: v for k, v in saved.result.items() if isinstance(v, int | float)}
        numbers.pop("done", None)
        self._store.add(
            "saved",
            id=trial.id,
            checkpoint=saved.checkpoint,
            result=numbers,
            is_new=live.has_unsaved_result,
            end=live.end,
            **config_fields(saved.config) if is_mutated else {},
        )
        live.has_unsaved_result = False
        self.retention.add(self.ledger.events[-1])
        if self._awaited:
            self._awaited.discard(trial.id)

    def _record_end(self, trial: TrialRecord, end: End | None, error: str | None = None) -> None:
        if trial.end != end:
            self._store.add("ended", id=trial.id, end=end, **{"error": error} if error else {})

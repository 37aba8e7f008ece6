"""`Study`: all of a sweep's policy, and the only writer of its ledger. It starts no process."""

import collections
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tune_sgd.errors import SettingsError, warn
from tune_sgd.search.space import Config
from tune_sgd.storage import commands, history, ledger
from tune_sgd.storage.ledger import OPEN_ENDS, End, TrialRecord
from tune_sgd.storage.retention import Retention
from tune_sgd.storage.store import Store
from tune_sgd.sweeps import identity, messages, resuming
from tune_sgd.sweeps.arguments import Plan
from tune_sgd.sweeps.configs import config_fields, config_of, configs_for
from tune_sgd.utils.configs import overlaid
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


class Study:
    """Begins a sweep in `store`, or goes on with the one that is there.

    An executor asks for trials to run, and tells what becomes of them. Commands may come between.
    """

    def __init__(self, store: Store, plan: Plan) -> None:
        self.plan = plan
        self.path = store.path
        self._store = store
        about = identity.about(plan)
        is_new_space = False
        if store.ledger.has_results:
            identity.check_same(store.ledger.about, about, plan.force_resume, store.path)
            is_new_space = bool(identity.changed_keys(store.ledger.about, about))
            about |= identity.check_files(store.ledger, plan.force_resume, store.path)
        else:
            store.clear()
        self.retention = Retention(store, plan.metric, plan.mode, plan.keep)
        self.ledger = store.ledger
        self._record_call(about, is_new_space)
        self.configs = configs_for(plan, store)
        #: The trials in the ledger that have yet to be handed out, and those that have been.
        self._waiting: collections.deque[TrialRecord] = collections.deque()
        self._live: dict[str, _LiveTrial] = {}
        #: After `StopSweep`, the trials whose current iteration is waited for.
        self._awaited: set[str] | None = None
        reopened = [*resuming.reopened(store.ledger, store.path, plan)]
        for trial, end in reopened:
            if end is not None:
                store.rewind(trial)
                self._record_end(trial, end)
        self._begin(trial for trial, end in reopened if end is None)
        self._record_limits()
        self.read_commands()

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
                live.end = self._end_at(news.result, trial) or live.end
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
                end = "failed" if news.error else live.end
                self._record_end(trial, end or self._usual_end(trial), news.error)
                if live.informs_searcher:
                    self.configs.tell_end(trial, news.result)
        return live.end is not None

    def command(self, command: commands.Command, name: str | None = None) -> None:
        """`name` goes into the ledger, by the same line as the command's effect."""
        match command:
            case commands.StopTrial():
                trial = commands.trial_named(self.ledger, command.trial_id)
                self._store.add("stop", trial=trial.id, command=name)
                self._stop_trial(trial)
            case commands.StopSweep():
                self._store.add("stop", trial=None, command=name)
                self._awaited = set(self._live)
            case commands.AddConfig():
                place = sum(trial.is_added for trial in self._waiting)
                self._waiting.insert(place, self._record_added(command, name))

    def read_commands(self) -> None:
        """Carries out those that other processes have left in the folder."""
        for file in commands.waiting(self.path):
            if file.stem not in self.ledger.commands:
                try:
                    command = commands.read(file)
                except Exception as error:  # Unpickling a config may raise anything.
                    warn(f"The command in {file} cannot be read, and is dropped: {error!r}")
                else:
                    self._try_command(command, file.stem)
            # A ledger without results is cleared by the next call, which must add the config anew.
            trials = self.ledger.trials.values()
            if self.ledger.has_results or not any(file.stem == each.command for each in trials):
                file.unlink(missing_ok=True)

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
    def is_told_to_stop(self) -> bool:
        return self._awaited is not None

    @property
    def has_added_config(self) -> bool:
        """Whether the next trial is one that should go before all that the executor has queued."""
        return bool(self._waiting) and self._waiting[0].command is not None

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

    def _end_at(self, result: dict[str, Any], trial: TrialRecord) -> End | None:
        if result.get("done"):
            return "done"
        if trial.is_told_to_stop:
            return "stopped"
        is_at_limit = self.plan.is_at_limit(result["training_iteration"], trial.inherited)
        return "limit" if is_at_limit else None

    def _try_command(self, command: commands.Command, name: str) -> None:
        try:
            self.command(command, name)
        except SettingsError as error:
            warn(f"A command no longer fits the sweep, and is dropped. {error}")

    def _stop_trial(self, trial: TrialRecord) -> None:
        """One that the executor has ends at its next result, or as the executor withdraws it."""
        if trial.id not in self._live and trial.end in OPEN_ENDS:
            if trial in self._waiting:
                self._waiting.remove(trial)
            informs_searcher = trial.informs_searcher
            self._store.rewind(trial)
            self._record_end(trial, "stopped")
            if informs_searcher:
                self.configs.tell_end(trial, trial.result or None)

    def _record_call(self, about: dict[str, Any], is_new_space: bool) -> None:
        old = self.ledger
        new = {"format": ledger.FORMAT_VERSION, "about": about, "keep": self.retention.keep}
        if new != {"format": old.format, "about": old.about, "keep": old.keep}:
            new |= {"is_new_space": True} if is_new_space else {}
            self._store.add("sweep", **new, sweep_id=old.id or secrets.token_hex(4))

    def _record_limits(self) -> None:
        added = sum(trial.command is not None for trial in self.ledger.trials.values())
        trials = self.plan.max_trials if self.plan.is_adaptive else self.total - added
        limits = {"budget": self.plan.budget, "trials": trials}
        if limits != self.ledger.limits:
            self._store.add("limits", limits=limits)

    def _record_added(self, command: commands.AddConfig, name: str | None) -> TrialRecord:
        if command.start_from is None:
            config = self.configs.completed(command.config)
            return self._record_trial(config, added=True, command=name)
        checkpoint, iteration = commands.last_checkpoint(self.path, self.ledger, command.start_from)
        self._store.inherit(checkpoint, self._next_id())
        trial = self._record_trial(
            overlaid(config_of(self.ledger.trials[command.start_from]), command.config),
            added=True,
            command=name,
            start_from=command.start_from,
            checkpoint=ledger.INHERITED,
            result={"training_iteration": iteration},
            is_new=False,
        )
        self.retention.add(self.ledger.events[-1])
        return trial

    def _record_trial(self, config: Config, **fields: Any) -> TrialRecord:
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

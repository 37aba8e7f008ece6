"""`AdaptiveStudy`: a study whose trials an `AdaptiveSearch` starts, pauses and resumes."""

import collections
import math
from collections.abc import Iterable
from typing import Literal

from tune_sgd.search.adaptive import NEW
from tune_sgd.storage.ledger import OPEN_ENDS, End, TrialRecord
from tune_sgd.sweeps import messages
from tune_sgd.sweeps.configs import config_of
from tune_sgd.sweeps.study import Job, Study
from tune_sgd.trial.adaptive import AdaptiveScheduler, value_of
from tune_sgd.utils.metrics import CANNOT_PAUSE

#: If so many trials fail before any has a result, the fault is not in their configs.
_MOST_FAILURES = 20


class AdaptiveStudy(Study):
    """The plan's scheduler tells the search of results, and resumes the trials that Tune holds.

    This class builds the search from the ledger, and hands out the trials that Tune lacks.
    """

    def _begin(self, reopened: Iterable[TrialRecord]) -> None:
        plan = self.plan
        assert isinstance(plan.scheduler, AdaptiveScheduler)
        self.search = plan.scheduler.begin(plan.space, plan.metric, plan.mode)
        values = collections.defaultdict(list)
        for event in self.ledger.events:
            if event["event"] == "saved" and event["is_new"]:
                values[event["id"]].append(value_of(event["result"], plan.metric))
        #: The trials of earlier calls that may go on, until they are handed out.
        self._dormant = {trial.id: trial for trial in reopened}
        for trial in self.ledger.trials.values():
            is_open = trial.id in self._dormant
            if trial.is_added and is_open:
                self._waiting.append(self._dormant.pop(trial.id))
            elif not trial.is_added:
                failure = [math.nan] * (trial.end == "failed" and not is_open)
                end: Literal["stopped", "done"] = "done" if trial.end == "done" else "stopped"
                # One that has reached the limit waits at the last rung.
                is_waiting = is_open or trial.end == "limit"
                self.search.restore(
                    trial.id,
                    config_of(trial),
                    values[trial.id] + failure,
                    None if is_waiting else end,
                    CANNOT_PAUSE not in trial.result,
                )
        self._heed_ends()

    def _draw(self, has_room: bool) -> Job | None:
        name = self.search.up_next if has_room else None
        if name in self._dormant:
            self.search.ask()
            trial = self._dormant.pop(name)
            self._record_end(trial, None)
            self._store.rewind(trial)
            return self._hand_out(trial, config_of(trial))
        job = self.search.ask(self._next_id()) if name == NEW else None
        return job and self._hand_out(self._record_trial(job.config), job.config)

    def tell(self, news: messages.News) -> bool:
        is_to_end = super().tell(news)
        if isinstance(news, messages.Ended) and news.error and news.trial_id in self.search:
            self.search.end(news.trial_id, has_failed=True)
        if isinstance(news, messages.Saved | messages.Ended):
            self._heed_ends()
        return is_to_end

    def close(self) -> None:
        for trial in self.ledger.trials.values():
            if trial.end is None and not trial.is_added and self._awaited is None:
                self._store.rewind(trial)
                self._record_end(trial, "paused")
        super().close()

    @property
    def total(self) -> int:
        return max(len(self.ledger.trials), self.plan.max_trials or 0)

    @property
    def done(self) -> int:
        return super().done - len(self._dormant)

    def _can_draw(self) -> bool:
        return not self.search.is_finished

    def _usual_end(self, trial: TrialRecord) -> End:
        return "paused" if self.search.is_paused(trial.id) else "stopped"

    def _stop_trial(self, trial: TrialRecord) -> None:
        super()._stop_trial(trial)
        self._dormant.pop(trial.id, None)
        if trial.id in self.search:
            self.search.stop(trial.id)

    def _heed_ends(self) -> None:
        """Frees the checkpoints of hopeless trials, and ends a search that has no more use."""
        for name in sorted(self.search.given_up - self._live.keys()):
            self.search.given_up.remove(name)
            self._dormant.pop(name, None)
            if self.ledger.trials[name].end in OPEN_ENDS:
                self._record_end(self.ledger.trials[name], "stopped")
        failures = 0 if self.ledger.has_results else super().done
        if failures >= _MOST_FAILURES or self._has_met_target():
            self.search.halt()

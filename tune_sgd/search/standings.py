"""`Standings`: which trials run, wait or are over, which leads, and what they have cost."""

import math
import sys

from tune_sgd.search.rungs import Rungs
from tune_sgd.search.trial import Trial

#: The part of the iterations that goes to probes, which look for slow starters.
_PROBING = 0.15


class Standings:
    """`most` are the iterations of one trial, and `budget` those of all."""

    def __init__(self, rungs: Rungs, most: int | None, budget: int | None) -> None:
        self.rungs = rungs
        self.most = most
        self.budget = budget
        self.spent = 0
        self.left_for_probes = 0.0
        self.trials: dict[str, Trial] = {}
        #: The running trials, each with the end of its job.
        self.stops: dict[Trial, int] = {}
        #: Paused trials that go on whatever their rank: those with no score yet, and good probes.
        self.due: list[Trial] = []
        #: The ids of paused trials for which their rung had no more room.
        self.given_up: set[str] = set()
        #: The trial with the best score so far, of those that have not failed.
        self.leader: Trial | None = None
        #: The most iterations after which a trial has ended by itself.
        self.longest_ended = 0
        self.can_pause = True

    @property
    def left(self) -> int:
        """The iterations that are neither spent nor given out."""
        promised = sum(self._promised(trial) - trial.done for trial in self.stops)
        return (sys.maxsize if self.budget is None else self.budget) - self.spent - promised

    @property
    def horizon(self) -> int:
        """How long the winner is to train. It is a guess until a trial has ended by itself."""
        if self.most:
            return self.budget // 2 if self.budget and self.budget < self.most else self.most
        leading = self.leader.done if self.leader and not self.leader.is_over else 0
        return max(self.longest_ended or (self.budget or 8 * leading) // 4, leading + 1)

    @property
    def owed(self) -> int:
        """The iterations that the leader lacks, after any job that it has."""
        leader = self.leader
        if leader is None or leader.is_over:
            return 0
        return max(
            0, self.horizon - (self._promised(leader) if leader in self.stops else leader.done)
        )

    @property
    def lowest(self) -> int:
        """The level at which new trials are judged. A rung that misjudged the leader is skipped."""
        return int(self.leader is not None and self.rungs.began_poorly(self.leader))

    def is_paused(self, trial: Trial) -> bool:
        return not (trial.is_over or trial in self.stops) and trial.done < (self.most or math.inf)

    def begin(self, trial: Trial, stop: int) -> None:
        self._unpause(trial)
        self.stops[trial] = min(stop, trial.done + self.left)

    def record(self, trial: Trial, iteration: int, score: float) -> None:
        """Lower is better. Infinity is no score, and NaN a failure."""
        gained = iteration - trial.done
        self._unpause(trial)
        self.spent += gained
        self.left_for_probes += gained * (_PROBING - (trial.is_probe and len(trial.scores) < 3))
        trial.curve += [trial.best] * gained
        if math.isnan(score):
            self._fail(trial)
        if trial.is_over:
            return
        trial.curve[-1] = min(trial.best, score)
        self.rungs.record(trial, self.horizon)
        if trial.best < (self.leader.best if self.leader else math.inf):
            self.leader = trial
        if trial.done >= self.stops.get(trial, 0):
            self.pause(trial)

    def pause(self, trial: Trial) -> None:
        self.stops.pop(trial, None)
        if trial.done >= (self.most or math.inf) and not trial.scores:
            self.close(trial)
        elif not trial.scores or self._may_overtake(trial):
            self.due.append(trial)
        elif hopeless := self.rungs.pause(trial):
            hopeless.is_over = True
            self.given_up.add(hopeless.id)

    def close(self, trial: Trial, by_itself: bool = False) -> None:
        self._unpause(trial)
        self.stops.pop(trial, None)
        trial.is_over = True
        if by_itself:
            self.longest_ended = max(self.longest_ended, trial.done)

    def _promised(self, trial: Trial) -> int:
        """A trial that cannot pause, and has passed a rung, must be able to go on to its end."""
        is_known = bool(self.most or self.longest_ended)
        return max(
            self.stops[trial],
            self.horizon * (is_known and not self.can_pause and bool(trial.scores)),
        )

    def _fail(self, trial: Trial) -> None:
        self.close(trial)
        trial.has_failed = True
        if trial is self.leader:
            others = (t for t in self.trials.values() if t.best < math.inf and not t.has_failed)
            self.leader = min(others, key=lambda each: each.best, default=None)

    def _may_overtake(self, trial: Trial) -> bool:
        """Whether a trial that has skipped the first rung is to pass the second, by its curve."""
        is_judged = len(trial.scores) == 2 and trial.done < self.horizon
        if not (is_judged and self.leader and (trial.is_probe or self.lowest)):
            return False
        return trial.speeds_up or trial.forecast(self.horizon) < self.leader.best

    def _unpause(self, trial: Trial) -> None:
        self.rungs.remove(trial)
        if trial in self.due:
            self.due.remove(trial)

"""Successive halving: trials pause at rungs, and the best at each go on to the next."""

import bisect

from tune_sgd.search.trial import Trial

#: At each rung. This bounds the checkpoints on disk.
_MOST_PAUSED = 8
_FACTOR = 4
#: By default, the first rung is about this part of a whole training.
_FIRST_PART = 64
_MOST_RUNGS = 20


class _Rung:
    def __init__(self, iteration: int) -> None:
        self.iteration = iteration
        #: Of all trials that have reached it, best first.
        self.scores: list[float] = []
        #: The trials that wait here, best first.
        self.paused: list[Trial] = []


class Rungs:
    """Of each `one_in` trials at a rung, the best goes on. The last rung is a training's end."""

    def __init__(self, first: int | None, last: int | None, one_in: int) -> None:
        first = first or max(1, round((last or 1) / _FIRST_PART))
        last = last or _FACTOR**_MOST_RUNGS
        lower = (first * _FACTOR**power for power in range(_MOST_RUNGS))
        # So near the end, a pause would save little.
        self._all = [_Rung(each) for each in (*(n for n in lower if 3 * n <= 2 * last), last)]
        self._one_in = one_in

    def iteration(self, level: int) -> int:
        """That of the rung with so many below it, or of the last."""
        return self._all[min(level, len(self._all) - 1)].iteration

    def record(self, trial: Trial, horizon: int) -> None:
        """Enters the trial at each rung that it has newly reached with a score."""
        for rung in self._all[len(trial.scores) :]:
            if trial.done < rung.iteration or trial.best == float("inf"):
                return
            # From the third rung on, a curve is long enough to say where it leads.
            trial.scores.append(trial.best if len(trial.scores) < 2 else trial.forecast(horizon))
            bisect.insort(rung.scores, trial.scores[-1])

    def pause(self, trial: Trial) -> Trial | None:
        """Returns the worst that waits at its rung, if there is no room for that any more."""
        paused = self._rung_of(trial).paused
        bisect.insort(paused, trial, key=lambda each: each.scores[-1])
        return paused.pop() if len(paused) > _MOST_PAUSED else None

    def remove(self, trial: Trial) -> None:
        if trial.scores and trial in self._rung_of(trial).paused:
            self._rung_of(trial).paused.remove(trial)

    def heads(self, lowest: int) -> list[Trial]:
        """The best paused trial of each rung from this level on but the last, highest first."""
        return [rung.paused[0] for rung in reversed(self._all[lowest:-1]) if rung.paused]

    def is_among_best(self, trial: Trial, at_least: int = 0) -> bool:
        """Equal scores share their places, so that a plateau at chance is not promoted."""
        scores = self._rung_of(trial).scores
        ahead = bisect.bisect_left(scores, trial.scores[-1])
        place = (ahead + 1 + bisect.bisect_right(scores, trial.scores[-1])) // 2
        return place <= max(at_least, len(scores) // self._one_in)

    def is_first(self, trial: Trial) -> bool:
        return trial.scores[-1] == self._rung_of(trial).scores[0]

    @property
    def finished(self) -> int:
        """How many trials have reached the last rung."""
        return len(self._all[-1].scores)

    def began_poorly(self, trial: Trial) -> bool:
        """Whether it was in the worse half at the first rung."""
        scores = self._all[0].scores
        return bool(trial.scores) and 2 * bisect.bisect_left(scores, trial.scores[0]) > len(scores)

    def _rung_of(self, trial: Trial) -> _Rung:
        return self._all[len(trial.scores) - 1]

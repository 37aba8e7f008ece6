"""`AdaptiveSearch`: which trial to start or resume next, within a budget of iterations."""

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from tune_sgd.errors import SettingsError
from tune_sgd.search.arguments import check_space, checked_initial
from tune_sgd.search.planning import Step, next_step, step_without_pause
from tune_sgd.search.rungs import Rungs
from tune_sgd.search.sampler import Sampler
from tune_sgd.search.space import Config, Space, covers
from tune_sgd.search.standings import Standings
from tune_sgd.search.trial import Trial
from tune_sgd.settings import checks
from tune_sgd.utils.configs import copy_groups

#: What `up_next` is if the next job starts a trial.
NEW = "a new trial"
#: One in so many goes on from a rung. If trials are what is counted, each is worth more.
_ONE_IN = 8
_ONE_IN_BY_COUNT = 3
#: The scores that the model waits for, from the first rung or else from the second.
_LEAST_SCORES = (10, 4)
#: With fewer configs to try, none that leads is passed over in the hope of a better one.
_MANY_TRIALS = 50


class Job(NamedTuple):
    """Train `config` on, from `start` iterations that are done, until `stop` are."""

    trial_id: str
    config: Config
    start: int
    stop: int


class AdaptiveSearch:
    """The policy of a search by budget, for any executor. docs/budget.rst describes it.

    Args:
        space: Constants, grids and Tune's distributions, nested in any way.
        mode: "min" or "max".
        max_iterations: Those of a whole training. Without it, trials must end by themselves.
        budget: The iterations of all trials together.
        seed: Makes the search repeat, if it is told the same in the same order.
        initial: Configs to run first. What they leave out is drawn.
        min_iterations: Where trials are first judged. By default 1, or a 64th of a long training.
        max_trials: How many trials it may start.

    Example:
        >>> import tune_sgd
        >>> from ray import tune
        >>> search = tune_sgd.AdaptiveSearch({"x": tune.uniform(0, 9)}, "min", 10, budget=60)
        >>> while job := search.ask():
        ...     for iteration in range(job.start + 1, job.stop + 1):
        ...         search.tell(job.trial_id, iteration, abs(job.config["x"] - 3) + 1 / iteration)
        >>> search.spent, round(search.best_config["x"])
        (60, 3)
    """

    def __init__(
        self,
        space: Mapping[str, Any],
        mode: str = "min",
        max_iterations: int | None = None,
        budget: int | None = None,
        seed: int | None = 0,
        initial: Sequence[Mapping[str, Any]] = (),
        *,
        min_iterations: int | None = None,
        max_trials: int | None = None,
    ) -> None:
        space = checks.check_dict("space", space)
        check_space(space)
        self._space = Space(space)
        self._sampler = Sampler(self._space)
        self._sign = 1 if checks.one_of("min", "max")("mode", mode) == "min" else -1
        most = checks.optional(checks.check_count, "max_iterations", max_iterations)
        first = checks.optional(checks.check_count, "min_iterations", min_iterations)
        budget = checks.optional(checks.check_count, "budget", budget)
        self._most_trials = checks.optional(checks.check_count, "max_trials", max_trials)
        seed = checks.optional(checks.count_from_zero, "seed", seed)
        self._seed = np.random.SeedSequence(seed).generate_state(2).tolist()
        self._initial = checked_initial(initial, space)
        one_in = _ONE_IN_BY_COUNT if max_trials and not budget else _ONE_IN
        self._standings = Standings(Rungs(first, most, one_in), most, budget)
        self._trials = self._standings.trials
        #: The ids of paused trials that will never go on, so that their checkpoints can go.
        self.given_up = self._standings.given_up
        self._is_closing = False
        self._is_halted = False

    def __contains__(self, trial_id: str) -> bool:
        return trial_id in self._trials

    def ask(self, new_id: str | None = None) -> Job | None:
        """The next job, or None if none can start now. `new_id` names a trial that it starts."""
        if (step := self._next()) is None:
            return None
        trial = step.trial or self._new_trial(new_id, step.is_probe)
        self._standings.begin(trial, step.stop)
        return Job(trial.id, copy_groups(trial.config), trial.done, self._standings.stops[trial])

    def tell(self, trial_id: str, iteration: int, value: float | None) -> None:
        """Takes a trial's score. NaN is divergence or failure, and None an iteration without one.

        An iteration that it was told of before, as after a retry, is ignored.
        """
        trial = self._trial(trial_id)
        score = math.inf
        if value is not None:
            score = self._sign * float(value) if math.isfinite(value) else math.nan
        if iteration > trial.done:
            self._standings.record(trial, iteration, score)

    def go_on(self, trial_id: str, can_pause: bool = True) -> bool:
        """After `tell`: whether to train on at once, within the job or with the trial's next one.

        If not, the trial waits for `ask`. One that cannot pause is then over.
        """
        standings = self._standings
        trial = self._trial(trial_id)
        standings.can_pause &= can_pause
        if not standings.is_paused(trial):
            return trial in standings.stops
        if can_pause or self._is_halted:
            step = self._next()
        else:
            has_rivals = min(self._space.size, self._most_trials or math.inf) >= _MANY_TRIALS
            step = step_without_pause(standings, trial, has_rivals)
        if step is not None and step.trial is trial:
            standings.begin(trial, step.stop)
        elif not can_pause:
            standings.close(trial)
        return trial in standings.stops

    def end(self, trial_id: str, has_failed: bool = False) -> None:
        """Tells that a trial has ended by itself, such as by stopping early."""
        trial = self._trial(trial_id)
        if has_failed and not trial.has_failed:
            self.tell(trial_id, trial.done + 1, math.nan)
        elif not trial.is_over and trial.done != self._standings.most:
            self._standings.close(trial, by_itself=True)

    def stop(self, trial_id: str) -> None:
        """Gives a trial no further job, whatever its scores."""
        self._standings.close(self._trial(trial_id))

    def restore(
        self,
        trial_id: str,
        config: Config,
        values: Sequence[float | None],
        end: Literal["stopped", "done"] | None = None,
        can_pause: bool = True,
    ) -> None:
        """Adds a trial of an earlier search, with the values that it had. They count as spent.

        It may go on, unless it was stopped or has ended by itself.
        """
        standings = self._standings
        standings.can_pause &= can_pause
        self._initial = [given for given in self._initial if not covers(config, given)]
        point = self._space.point_of(config, self._rng())
        # The space may have changed since, and the point then stands for another config.
        is_placed = self._space.has_place_for(config)
        is_exact = is_placed and covers(config, self._space.config_at(point, self._rng()))
        trial = self._add(trial_id, config, point, is_taken=is_exact)
        trial.informs_model = is_placed
        standings.stops[trial] = sys.maxsize
        for iteration, value in enumerate(values, 1):
            self.tell(trial_id, iteration, value)
        standings.left_for_probes = 0
        if end:
            standings.close(trial, by_itself=end == "done")
        elif not trial.is_over:
            standings.pause(trial)

    def hurry(self, seconds_left: float, seconds_each: Mapping[str, float]) -> None:
        """For a search by the clock: once the leader needs the time that is left, it goes first.

        `seconds_each` has an iteration's time for each trial's id.
        """
        if leader := self._standings.leader:
            needed_s = self._standings.owed * seconds_each.get(leader.id, 0)
            self._is_closing = needed_s > seconds_left

    def halt(self) -> None:
        """Gives out no further job."""
        self._is_halted = True

    def is_paused(self, trial_id: str) -> bool:
        """Whether the trial waits, and may go on."""
        return trial_id in self and self._standings.is_paused(self._trials[trial_id])

    @property
    def up_next(self) -> str | None:
        """The id of the trial that `ask` would resume, "a new trial", or None."""
        step = self._next()
        return step and (step.trial.id if step.trial else NEW)

    @property
    def is_finished(self) -> bool:
        """Whether no job runs, and none will."""
        return not self._standings.stops and self._next() is None

    @property
    def spent(self) -> int:
        """The iterations that it has been told of. A failure counts as one."""
        return self._standings.spent

    @property
    def best_config(self) -> Config | None:
        """That of the leader: the trial with the best score so far."""
        leader = self._standings.leader
        return copy_groups(leader.config) if leader else None

    def _next(self) -> Step | None:
        if self._standings.left <= 0 or self._is_halted:
            return None
        has_room = len(self._trials) < (self._most_trials or math.inf)
        if has_room and self._initial:
            return Step(None, self._standings.rungs.iteration(0))
        can_start = has_room and not self._sampler.is_exhausted
        return next_step(self._standings, can_start, self._is_closing)

    def _new_trial(self, name: str | None, is_probe: bool) -> Trial:
        rng = self._rng()
        name = name or f"{len(self._trials):05d}"
        if self._initial:
            given = self._initial.pop(0)
            point = self._space.point_of(given, rng)
            trial = self._add(name, self._space.config_at(point, rng, given), point)
            trial.is_initial = True
            return trial
        scores = {} if is_probe else self._scores()
        running = [trial for trial in self._standings.stops if trial not in scores]
        point = self._sampler.propose(scores, running, rng)
        trial = self._add(name, self._space.config_at(point, rng), point)
        trial.is_probe = is_probe
        return trial

    def _scores(self) -> dict[Trial, float]:
        """What the model learns from. Where curves cross, that is where they seem to lead."""
        lowest = self._standings.lowest
        end = self._standings.horizon * lowest
        scores = {
            trial: math.inf if trial.has_failed else trial.forecast(end)
            for trial in self._trials.values()
            if trial.informs_model
            and (
                trial.has_failed
                or len(trial.scores) > lowest
                or (trial.is_over and not trial.scores)
            )
        }
        return scores if len(scores) >= _LEAST_SCORES[lowest] else {}

    def _add(self, name: str, config: Config, point: np.ndarray, is_taken: bool = True) -> Trial:
        if name in self._trials:
            raise SettingsError(f"The search already has a trial {name!r}. Give another id.")
        if is_taken:
            self._sampler.take(point)
        self._trials[name] = Trial(name, config, point)
        return self._trials[name]

    def _trial(self, trial_id: str) -> Trial:
        if trial_id not in self._trials:
            raise SettingsError(f"The search has no trial {trial_id!r}. Give a job's trial_id.")
        return self._trials[trial_id]

    def _rng(self) -> np.random.Generator:
        return np.random.default_rng([*self._seed, len(self._trials)])

"""What a free worker does next: a promotion, a new trial, or a step of the last round."""

import sys
from typing import NamedTuple

from tune_sgd.search.standings import Standings
from tune_sgd.search.trial import Trial

#: A first model is finished by the time that so many whole trainings are spent, and a further one
#: with each doubling. So a search that is interrupted has one, too.
_FIRST_MODEL = 2.4
#: To be the best of fewer says too little to be worth a whole training.
_LEAST_RIVALS = 5


class Step(NamedTuple):
    """A job that is not given out yet. Without a trial, it starts one."""

    trial: Trial | None
    stop: int
    is_probe: bool = False

    @property
    def cost(self) -> int:
        return self.stop - (self.trial.done if self.trial else 0)


def next_step(standings: Standings, can_start: bool, is_closing: bool) -> Step | None:
    """The usual step, unless the leader needs the iterations or the time that are left."""
    step = _usual_step(standings, can_start)
    leader = standings.leader
    if not standings.owed or (step is not None and step.trial is leader):
        return step
    left = standings.left
    is_last_chance = step is not None and left - step.cost < standings.owed <= left
    is_idle = step is None and not standings.stops
    if leader not in standings.stops and (is_last_chance or is_idle or is_closing):
        return Step(leader, standings.most or sys.maxsize)
    return None if is_last_chance else step


def promotion(standings: Standings, trial: Trial) -> Step:
    # A trial may be past its rung without a score, if not every iteration has one.
    stop = max(standings.rungs.iteration(len(trial.scores)), trial.done + 1)
    # Promising it more than any trial has lasted would keep others from the budget.
    is_usual = not standings.most and trial.done <= standings.longest_ended > 0
    return Step(trial, min(stop, standings.longest_ended + 1) if is_usual else stop)


def step_without_pause(standings: Standings, trial: Trial, has_rivals: bool) -> Step | None:
    """For a trial at a rung that must go on now or never. `has_rivals`: more trials will come."""
    rungs = standings.rungs
    is_known = standings.most or standings.longest_ended
    if standings.left < (standings.horizon - trial.done if is_known else 1):
        return None
    is_good = trial in standings.due or rungs.is_among_best(trial, at_least=1)
    # The first trial that ends by itself shows how long a training is.
    if standings.left < standings.horizon or not (has_rivals and is_known):
        has_model = rungs.finished or standings.longest_ended or standings.stops
        is_good |= not has_model and standings.left < standings.horizon
    elif len(trial.scores) == 1 and not trial.is_initial:
        is_good &= len(standings.trials) - len(standings.stops) >= _LEAST_RIVALS
    return promotion(standings, trial) if is_good else None


def _usual_step(standings: Standings, can_start: bool) -> Step | None:
    """The highest promotion or else a new trial, if the last round still fits after it."""
    if unscored := [trial for trial in standings.due if not trial.scores]:
        return promotion(standings, unscored[0])
    rungs = standings.rungs
    lowest = standings.lowest
    heads = rungs.heads(lowest)
    steps = [promotion(standings, t) for t in (*standings.due, *filter(rungs.is_among_best, heads))]
    steps = [*_interim_model(standings, heads), *steps]
    new = Step(None, rungs.iteration(lowest))
    if can_start and not lowest and standings.left_for_probes >= rungs.iteration(1):
        steps.append(Step(None, rungs.iteration(1), is_probe=True))
    spare = standings.left - (standings.horizon - new.stop)
    for step in [*steps, *[new] * can_start]:
        if step.cost <= spare:
            return step
    if standings.budget is None:
        return None
    # A new trial could no longer be finished, and one that cannot pause not later either.
    is_useful = can_start and (standings.can_pause or standings.leader is None)
    return _last_round(standings, [*heads, *standings.due], new if is_useful else None)


def _interim_model(standings: Standings, heads: list[Trial]) -> list[Step]:
    """Finishes the furthest trial that is the best at its rung, if a model is due."""
    most = standings.most
    best = next(filter(standings.rungs.is_first, heads), None)
    if not most or best is None:
        return []
    models = standings.rungs.finished + sum(stop == most for stop in standings.stops.values())
    is_due = (standings.spent + most - best.done) / (_FIRST_MODEL * most) >= 1 << models
    return [Step(best, most)] * is_due


def _last_round(standings: Standings, waiting: list[Trial], otherwise: Step | None) -> Step | None:
    """The best of each rung goes on in turn, from the lowest up."""
    left = standings.left
    horizon = standings.horizon
    if left < horizon and any(stop < horizon for stop in standings.stops.values()):
        return None
    waiting = sorted(waiting, key=lambda trial: trial.done)
    can_finish = [trial for trial in waiting if horizon - trial.done <= left]
    return promotion(standings, (can_finish or waiting[::-1])[0]) if waiting else otherwise

"""Telling a true difference between two rehearsals from chance and rounding."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tune_sgd.checks.rehearser import Run
from tune_sgd.utils.metrics import by_tune_name, is_about_the_run

#: What a difference is called if it is in the model. Any other is called by its metric's key.
LEARNING = ""
#: A difference is true if it is this many times the control run's, under each of so many seeds.
_MARGIN = 4
_SEEDS = 3
#: While chance moves the gradients, a metric counts only if it differs by this much.
_GROSS = 0.25
#: Nondeterministic kernels move a metric by less than this.
_ROUNDING = 1e-4
_DIVERGED = 1e15


class Numbers(NamedTuple):
    """What one iteration has computed. The arrays are sketches."""

    #: The gradients of its first updates, and then whatever else tells what the model has learned.
    learning: list[np.ndarray]
    metrics: dict[str, np.ndarray]
    #: Equal in two iterations if they have drawn the same random numbers for the same samples.
    draws: object


class Difference(NamedTuple):
    """A quantity that differs, as it was expected and as it was found."""

    name: str
    expected: np.ndarray
    found: np.ndarray

    @property
    def size(self) -> float:
        return distance(self.expected, self.found)


def true_difference(
    pair: Callable[[int], tuple[Numbers, Numbers]],
    control: Callable[[int, bool], Numbers],
    slowed: Callable[[], Numbers],
    tolerance: Callable[[str], float],
) -> Difference | None:
    """The first quantity that differs beyond its `tolerance`, and beyond chance.

    `pair(seed)` gives what is expected and what is found. `control(seed, has_other_draws)`
    repeats the expected run. Good code seldom needs a control run, and hardly ever a second seed.
    `slowed()` repeats the first seed's expected run exactly, but more slowly.
    """
    suspects: dict[str, Difference] | None = None
    first: Numbers | None = None
    for seed in range(_SEEDS):
        expected, found = pair(seed)
        first = first or expected
        names = [LEARNING, *expected.metrics] if suspects is None else list(suspects)
        if not any(_beyond(name, expected, found, None, tolerance) for name in names):
            return None
        repeated = control(seed, expected.draws != found.draws)
        beyond = {name: _beyond(name, expected, found, repeated, tolerance) for name in names}
        # The first seed is the trial's own, so its numbers are the ones to show.
        suspects = {name: (suspects or {}).get(name, d) for name, d in beyond.items() if d}
        if not suspects:
            return None
    assert suspects
    assert first
    if LEARNING in suspects:
        return suspects[LEARNING]
    again = slowed()
    return next((d for name, d in suspects.items() if not _is_timing(name, first, again)), None)


def _is_timing(name: str, run: Numbers, slowed: Numbers) -> bool:
    """Whether the metric has moved with the clock, further than the gradients explain."""
    if name not in slowed.metrics:
        return True
    floor = max(map(distance, run.learning, slowed.learning), default=0.0)
    moved = distance(run.metrics[name], slowed.metrics[name])
    return moved > min(max(_MARGIN * floor, _ROUNDING), _GROSS)


def distance(first: np.ndarray, second: np.ndarray) -> float:
    """Relative to the larger. It is 0 if the first has diverged, since that tells nothing."""
    if first.shape != second.shape:
        return math.inf
    if not (np.abs(first) < _DIVERGED).all():
        return 0.0
    if not np.isfinite(second).all():
        return math.inf
    scale = max(np.linalg.norm(first), np.linalg.norm(second))
    return float(np.linalg.norm(first - second) / scale) if scale else 0.0


def summed(run: Run, part: Callable[[Any], np.ndarray], iteration: int) -> np.ndarray:
    """A sketch from the ranks' parts of it."""
    parts = [part(notes.iterations[iteration]) for notes in run.ranks]
    return np.sum([each for each in parts if each.shape == parts[0].shape], axis=0)  # type: ignore[no-any-return]


def gradients_of(run: Run, iteration: int) -> list[np.ndarray]:
    count = min(len(notes.iterations[iteration].updates) for notes in run.ranks)
    return [
        summed(run, lambda each: each.updates[number].gradients, iteration)  # noqa: B023
        for number in range(count)
    ]


def metrics_of(run: Run, iteration: int) -> dict[str, np.ndarray]:
    metrics = {}
    for result in run.results[iteration : iteration + 1]:
        for key, value in by_tune_name(result).items():
            values = np.array(value, dtype=object).ravel()
            is_numeric = all(isinstance(each, int | float) for each in values)
            if is_numeric and not is_about_the_run(key):
                metrics[key] = values.astype(float)
    return metrics


def shown(values: np.ndarray) -> str:
    return ", ".join(f"{value:.4g}" for value in values[:3]) + ", ..." * (len(values) > 3)


def _beyond(
    name: str,
    expected: Numbers,
    found: Numbers,
    control: Numbers | None,
    tolerance: Callable[[str], float],
) -> Difference | None:
    repeated = expected if control is None else control
    floor = 0.0
    is_alike = True
    for own, other, again in zip(
        expected.learning, found.learning, repeated.learning, strict=False
    ):
        floor = max(floor, distance(own, again))
        is_alike &= distance(own, other) <= tolerance(LEARNING)
        if name == LEARNING and distance(own, other) > max(tolerance(name), _MARGIN * floor):
            return Difference(name, own, other)
    if not all(name in each.metrics for each in (expected, found, repeated)):
        return None
    difference = Difference(name, expected.metrics[name], found.metrics[name])
    own_floor = distance(expected.metrics[name], repeated.metrics[name])
    is_repeatable = is_alike and floor <= tolerance(LEARNING)
    if is_repeatable and own_floor > max(tolerance(name), 1e-3):
        return None  # It varies while the model does not, so it is a timing or a random draw.
    least = max(tolerance(name), _MARGIN * own_floor, 0 if is_repeatable else _GROSS)
    return difference if difference.size > least else None

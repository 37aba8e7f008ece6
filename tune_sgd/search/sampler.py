"""`Sampler`: the next point to try, by its expected improvement over the trials so far."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from scipy.special import ndtri

from tune_sgd.search.model import GaussianProcess, expected_improvement
from tune_sgd.search.space import Space
from tune_sgd.search.trial import Trial

#: The part of the trials that stays random, in case the model is wrong.
_CHANCE = 0.1
#: The model is given so many of the best trials, and as many of the others.
_BEST_POINTS = 40
_MOST_RUNNING = 32
#: Candidates lie around the few best points, or anywhere.
_NEAR = 100
_ANYWHERE = 50
_ELITE = 4
_STEP = 0.25
_NEW_OPTION = 0.25
_MOST_DRAWS = 2000


class Sampler:
    """It gives no point twice."""

    def __init__(self, space: Space) -> None:
        self._space = space
        self._model = GaussianProcess(space.is_ordered)
        self._taken: set[bytes] = set()
        self._has_failed = False

    @property
    def is_exhausted(self) -> bool:
        return self._has_failed or len(self._taken) >= self._space.size

    def take(self, point: np.ndarray) -> None:
        self._taken.add(point.tobytes())

    def propose(
        self, scores: Mapping[Trial, float], running: Sequence[Trial], rng: np.random.Generator
    ) -> np.ndarray:
        """At random if there are no `scores`. Lower is better, and only their order counts."""
        for candidates in self._candidates(scores, running, rng):
            for point in candidates:
                if point.tobytes() not in self._taken:
                    return point  # type: ignore[no-any-return]
        # What is left is too unlikely to be drawn. Only `sample_from` can make a repeat differ.
        self._has_failed = not self._space.has_functions
        return point  # type: ignore[no-any-return]

    def _candidates(
        self, scores: Mapping[Trial, float], running: Sequence[Trial], rng: np.random.Generator
    ) -> Iterator[np.ndarray]:
        space = self._space
        if scores and space.dimensions and rng.random() >= _CHANCE:
            yield self._by_promise(*_sample_of(scores, rng), running, rng)
        for count in (1, _MOST_DRAWS):
            yield space.snapped(space.draw(rng, count))

    def _by_promise(
        self,
        points: np.ndarray,
        scores: np.ndarray,
        running: Sequence[Trial],
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Candidates, the most promising first."""
        space = self._space
        model = self._model
        model.fit(points, scores)
        near = points[rng.integers(min(_ELITE, len(points)), size=_NEAR)]
        steps = rng.normal(size=near.shape) * _STEP * np.exp(rng.uniform(-1, 1, (_NEAR, 1)))
        is_redrawn = ~space.is_ordered & (rng.random(near.shape) < _NEW_OPTION)
        near = np.where(is_redrawn, space.draw(rng, _NEAR), near + steps * space.is_ordered)
        candidates = space.snapped(np.vstack([near, space.draw(rng, _ANYWHERE)]))
        if running:
            # Taking them for as good as expected keeps the next trial from doing the same.
            awaited = np.array([trial.point for trial in running[-_MOST_RUNNING:]])
            scores = np.append(scores, model.predict(points, scores, awaited)[0])
            points = np.vstack([points, awaited])
        gains = expected_improvement(*model.predict(points, scores, candidates), scores.min())
        return candidates[np.argsort(-gains)]


def _sample_of(
    scores: Mapping[Trial, float], rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Points and their normal scores, the best first. No outlier can distort those."""
    values = np.array([*scores.values()])
    order = np.argsort(values, kind="stable")
    # Equal scores share their ranks.
    ranks = (values[order].searchsorted(values) + values[order].searchsorted(values, "right")) / 2
    chosen = np.append(order[:_BEST_POINTS], rng.permutation(order[_BEST_POINTS:])[:_BEST_POINTS])
    trials = [*scores]
    return np.array([trials[n].point for n in chosen]), ndtri(ranks[chosen] / len(values))

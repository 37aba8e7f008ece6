"""A Gaussian process with a Matern 5/2 kernel, and a length scale for each hyperparameter."""

import numpy as np
from scipy.linalg import cho_solve, cholesky, solve_triangular
from scipy.special import ndtr

_USUAL_NOISE = 0.1
_LEAST_NOISE = 1e-4
#: Each fit goes on from the last, so a few steps are enough.
_STEPS = 4
_STEP_SIZE = 0.15
#: The squared distance between two options of a choice that has no order.
_OTHER_OPTION = 0.25


class GaussianProcess:
    """For points in a unit cube, and scores with a mean of 0 and a variance of 1."""

    def __init__(self, is_ordered: np.ndarray) -> None:
        self._is_ordered = is_ordered
        # Points lie further apart in more dimensions.
        scale = max(1, len(is_ordered) / 4) ** 0.5
        #: The logarithms of the length scales and of the noise's variance. Their prior is normal.
        self._prior = np.log([*[scale] * len(is_ordered), _USUAL_NOISE])
        self._logs = self._prior.copy()

    def fit(self, points: np.ndarray, scores: np.ndarray) -> None:
        """Climbs the gradient of the posterior's logarithm."""
        gaps = self._gaps(points, points)
        eye = np.eye(len(points))
        for _ in range(_STEPS):
            distances = self._distances(gaps)
            inverse = cho_solve((cholesky(_matern(distances) + self._noise * eye), False), eye)
            weights = inverse @ scores
            by_kernel = (np.outer(weights, weights) - inverse) / 2
            by_distance = by_kernel * 5 / 3 * (1 + distances) * np.exp(-distances)
            by_scale = np.tensordot(by_distance, gaps) * np.exp(-2 * self._logs[:-1])
            gradient = np.append(by_scale, np.trace(by_kernel) * self._noise)
            self._logs += _STEP_SIZE * np.tanh((gradient - (self._logs - self._prior)) / 2)

    def predict(
        self, points: np.ndarray, scores: np.ndarray, others: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The means and the deviations at `others`."""
        kernel = _matern(self._distances(self._gaps(points, points)))
        lower = cholesky(kernel + self._noise * np.eye(len(points)), lower=True)
        across = _matern(self._distances(self._gaps(points, others)))
        whitened = solve_triangular(lower, across, lower=True)
        means = whitened.T @ solve_triangular(lower, scores, lower=True)
        return means, np.sqrt(np.maximum(1 - (whitened**2).sum(0), 1e-9))

    @property
    def _noise(self) -> float:
        return float(np.exp(self._logs[-1]) + _LEAST_NOISE)

    def _gaps(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """The squared distances of each pair of points, in each dimension."""
        gaps: np.ndarray = (left[:, None] - right) ** 2
        gaps[..., ~self._is_ordered] = (gaps[..., ~self._is_ordered] > 0) * _OTHER_OPTION
        return gaps

    def _distances(self, gaps: np.ndarray) -> np.ndarray:
        """In length scales, times the root of 5."""
        return np.sqrt(5 * (gaps @ np.exp(-2 * self._logs[:-1])))  # type: ignore[no-any-return]


def expected_improvement(means: np.ndarray, deviations: np.ndarray, best: float) -> np.ndarray:
    """Lower scores are better."""
    z = (best - means) / deviations
    return deviations * (z * ndtr(z) + np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi))  # type: ignore[no-any-return]


def _matern(distances: np.ndarray) -> np.ndarray:
    return (1 + distances + distances**2 / 3) * np.exp(-distances)  # type: ignore[no-any-return]

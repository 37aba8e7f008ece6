"""`Trial`: what a search knows of one config, and where its learning curve seems to lead."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

#: Gains are taken to shrink at least by this factor from one stretch of a curve to the next.
_SLOWEST_DECAY = 0.95
#: A curve speeds up if its last gain is so many times the one before.
_SPEED_UP = 1.2


@dataclass(eq=False)
class Trial:
    """Lower scores are better, and infinity stands for none yet."""

    id: str
    config: dict[str, Any]
    point: np.ndarray
    #: For each iteration, the best score up to it.
    curve: list[float] = field(default_factory=list)
    #: Its score at each rung that it has reached.
    scores: list[float] = field(default_factory=list)
    #: Whether it passes the first rung unjudged, and then goes by its curve's course.
    is_probe: bool = False
    is_initial: bool = False
    #: False for one with a choice that the space no longer has.
    informs_model: bool = True
    has_failed: bool = False
    is_over: bool = False

    @property
    def done(self) -> int:
        return len(self.curve)

    @property
    def best(self) -> float:
        return self.curve[-1] if self.curve else math.inf

    @property
    def speeds_up(self) -> bool:
        """As during a warm-up, when its end cannot be foreseen."""
        earlier, later = self._gains()
        return later > _SPEED_UP * earlier > 0

    def forecast(self, iteration: float) -> float:
        """Its score at that iteration, if its gains go on shrinking as they have."""
        earlier, later = self._gains()
        if not earlier or iteration <= self.done:
            return self.best
        decay = min(later / earlier, _SLOWEST_DECAY)
        stretches = (iteration - self.done) / (self.done // 4)
        return self.best - min(earlier, later) * decay * (1 - math.pow(decay, stretches)) / (
            1 - decay
        )

    def _gains(self) -> tuple[float, float]:
        """Over the last quarter but one of its curve, and over the last."""
        quarter = self.done // 4
        if not quarter or self.curve[-1 - 2 * quarter] == math.inf:
            return 0, 0
        middle = self.curve[-1 - quarter]
        return self.curve[-1 - 2 * quarter] - middle, middle - self.best

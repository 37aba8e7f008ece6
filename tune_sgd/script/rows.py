"""`Rows`: gathering the values that a script logs, one call at a time, into results."""

import collections
import math
from collections.abc import Collection, Mapping

from tune_sgd.training.results import RESERVED


class Rows:
    """A row is over once it has the sweep's metric, and the script waits or logs a key again."""

    def __init__(self, awaited: Collection[str]) -> None:
        self.complete: collections.deque[dict[str, float]] = collections.deque()
        self.open: dict[str, float] = {}
        #: For each key, the first way in which it was logged. A script may log it in several.
        self.sources: dict[str, str] = {}
        self._awaited = awaited

    def add(self, source: str, logged: Mapping[str, float]) -> None:
        named = {f"logged_{k}" if k in RESERVED else k: value for k, value in logged.items()}
        values = {k: v for k, v in named.items() if self.sources.setdefault(k, source) == source}
        again = values.keys() & self.open.keys()
        # The same epoch's number with further values, as in a final summary, is no new row.
        if any(key in self._awaited or values[key] != self.open[key] for key in again):
            self.close()
        self.open |= values

    def close(self) -> None:
        """Does nothing to a row that lacks the metric."""
        if self.open and all(key in self.open for key in self._awaited):
            self.complete.append(self.open)
            self.open = {}


def has_diverged(row: Mapping[str, float], awaited: Collection[str]) -> bool:
    """A score of NaN beside a finite loss is only missing, as in an epoch without validation."""
    has_loss = any("loss" in key.lower() and math.isfinite(value) for key, value in row.items())
    scores = [row[key] for key in awaited or row if key in row]
    return any(map(math.isinf, scores)) or (any(map(math.isnan, scores)) and not has_loss)

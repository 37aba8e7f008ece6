"""The results that no other beats on all of several metrics."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from tune_sgd.analysis.result_table import Goal, ResultTable
from tune_sgd.errors import SettingsError, TuneSGDError


def goals_of(results: ResultTable, given: Mapping[str, str]) -> list[Goal]:
    if not isinstance(given, Mapping) or len(given) < 2:
        raise SettingsError(
            f"metrics={given!r} cannot be used. Give two or more with their modes, as in "
            "{'val_accuracy': 'max', 'latency_ms': 'min'}."
        )
    return [results.goal(metric, mode) for metric, mode in given.items()]


def scored(results: ResultTable, goals: list[Goal]) -> pd.DataFrame:
    """The rows that have all the metrics."""
    numbers = set(results.ranked(goals[0])).intersection(*map(results.ranked, goals[1:]))
    if not numbers:
        names = " and ".join(goal.metric for goal in goals)
        raise TuneSGDError(f"No result has {names} together. Report them in one call.")
    return results.rows.iloc[sorted(numbers)]


def front(results: ResultTable, goals: list[Goal]) -> pd.DataFrame:
    """Best first by the first metric. Rows that are equal on all of them stay together."""
    rows = scored(results, goals)
    costs = np.column_stack([goal.sign * rows[goal.metric].to_numpy(float) for goal in goals])
    left = np.lexsort(costs.T[::-1])
    kept: list[int] = []
    # In this order nothing can beat the first row that is left.
    while len(left):
        first = costs[left[0]]
        kept += left[(costs[left] == first).all(1)].tolist()
        left = left[(costs[left] < first).any(1)]
    return rows.iloc[kept]

"""The statistics of `confirm`, and the file in which its outcome stays."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from tune_sgd.analysis.result_table import CONFIRMED_FILE, Goal, ResultTable
from tune_sgd.utils.files import replacing

#: How often, at most, one of several equally good configs comes out worse than their leader.
_RISK = 0.05


def compare(curves: list[np.ndarray], sign: int) -> pd.DataFrame:
    """A row for each config, best first, with the config's number as the index.

    Each config has a score for each seed and iteration, or NaN. All its seeds count at one
    iteration, since each seed's own best would reward a noisy curve.
    """
    iterations = [_best_iteration(each, sign) for each in curves]
    scores = pd.DataFrame([each[:, at] for each, at in zip(curves, iterations, strict=True)])
    table = scores.agg(["mean", "std", "count"], axis=1).astype({"count": int})
    # A config that has failed or diverged on a seed would otherwise gain by it.
    order = np.lexsort((sign * table["mean"].to_numpy(), -table["count"].to_numpy()))
    leader = scores.iloc[order[0]]
    table["within_noise"] = [
        own.count() == leader.count() and _is_noise((own - leader).dropna().to_numpy(), len(table))
        for _, own in scores.iterrows()
    ]
    table["training_iteration"] = np.add(iterations, 1)
    return table.iloc[order]


def _best_iteration(curves: np.ndarray, sign: int) -> int:
    frame = pd.DataFrame(curves)
    return int(np.lexsort((sign * frame.mean().to_numpy(), -frame.count().to_numpy()))[0])


def _is_noise(differences: np.ndarray, configs: int) -> bool:
    """A paired t-test. Any pair of configs might have been the one, so all pairs share the risk."""
    from scipy.special import stdtrit

    if len(differences) < 2 or not differences.any():
        return True
    error = differences.std(ddof=1) / math.sqrt(len(differences))
    critical = stdtrit(len(differences) - 1, 1 - _RISK / math.comb(configs, 2) / 2)
    return bool(abs(differences.mean()) <= critical * error)


def store(folder: Path, results: ResultTable, goal: Goal, table: pd.DataFrame) -> None:
    """The index of `table` is each config's row in `results`."""
    rows = results.rows
    records: list[Any] = json.loads(table.to_json(orient="records", double_precision=15))
    for record, row in zip(records, table.index, strict=True):
        record["trial_id"] = rows["trial_id"].iloc[row]
        record["origin"] = [results.attempt_of(row).id, int(rows["training_iteration"].iloc[row])]
    best_score = float(rows[goal.metric].iloc[results.ranked(goal)[0]])
    content = {"format": 1, **goal._asdict(), "best_score": best_score, "configs": records}
    with replacing(folder / CONFIRMED_FILE) as partial:
        partial.write_text(json.dumps(content, indent=1))

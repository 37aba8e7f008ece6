"""Saying that the winner lies at the edge of a searched range."""

from typing import Any

from tune_sgd.analysis.result_table import Goal, ResultTable
from tune_sgd.analysis.text import shown
from tune_sgd.storage import history
from tune_sgd.utils.configs import leaves
from tune_sgd.utils.metrics import is_number


def edge_note(results: ResultTable, goal: Goal, row: int) -> str | None:
    """An edge is a range's outer twentieth, or its outer fifth if no trial lies further out."""
    ledger = results.folder.ledger
    if ledger is None:
        return None
    winner = _flat(results.attempt_of(row).config)
    configs = [_flat(history.decode(trial.config)) for trial in ledger.trials.values()]
    scores = results.rows[goal.metric]
    ties = [_flat(results.attempt_of(n).config) for n in scores.index[scores == scores[row]]]
    found = []
    for key, (low, lower, low_fifth, high_fifth, upper, high) in ledger.about.get(
        "edges", {}
    ).items():
        value = winner.get(key)
        tried = [each[key] for each in configs if is_number(each.get(key))]
        if not is_number(value) or len(set(tried)) < 2:
            continue
        if any(each.get(key) != value for each in ties):
            continue
        is_low = value <= lower or value <= min(low_fifth, *tried)
        if is_low or value >= upper or value >= max(high_fifth, *tried):
            side = "lower" if is_low else "upper"
            place = f"at the {side}" if low <= value <= high else f"beyond the {side}"
            found.append(f"{key}={shown(value)} is {place} edge of {shown(low)} to {shown(high)}")
    fix = "A better value may lie beyond: widen the range, and run the same sweep for longer."
    return f"{'; '.join(found)}. {fix}" if found else None


def _flat(config: dict[str, Any]) -> dict[str, Any]:
    return {"/".join(map(str, path)): value for path, value in leaves(config)}

"""Comparing configs: over folds or seeds, and by how much each hyperparameter matters."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from tune_sgd.analysis.result_table import Goal, ResultTable, listed
from tune_sgd.errors import SettingsError, TuneSGDError, warn

#: Optuna's forest is slow on more.
_MOST_TRIALS = 300


def names_in(over: str | Sequence[str]) -> list[str]:
    """One or several hyperparameters, given with or without their columns' prefix."""
    return [str(n).removeprefix("config/") for n in ([over] if isinstance(over, str) else over)]


def summary(results: ResultTable, goal: Goal, over: str | Sequence[str]) -> pd.DataFrame:
    """A row for each config, best first. The index is the number of its best trial's best row."""
    names = names_in(over)
    columns = [f"config/{name}" for name in names]
    if not columns or not set(columns) <= set(results.trials.columns):
        known = [name.removeprefix("config/") for name in results.searched]
        raise SettingsError(f"over={over!r} names no hyperparameter. These vary: {listed(known)}.")
    leaders = results.leaders(goal)
    others = [name for name in results.searched if name not in columns]
    # A trial that did not finish might have scored better, so it must not pass for a whole fold.
    status = leaders["trial_id"].map(results.trials.set_index("trial_id")["status"])
    partial = leaders["trial_id"][status.isin(["ERROR", "RUNNING", "PAUSED", "PENDING"])]
    if len(partial):
        if len(partial) == len(leaders):
            raise TuneSGDError("No trial has finished with a score, so there is no summary yet.")
        warn(f"Left out the trials that failed or are not finished: {listed(partial.tolist())}.")
        leaders = leaders.drop(partial.index)
    # As text, since a list or None cannot be a group's key.
    keys = [repr(row) for row in leaders[others].to_numpy().tolist()]
    table = leaders[others][~pd.Index(keys).duplicated()]
    config_of = pd.Series(keys, index=leaders["trial_id"])
    best = _at_best_iteration(results, goal, config_of).loc[config_of.unique()]
    table = table.assign(**{name: best[name].to_numpy() for name in best.columns})
    if len(table) > 1 and table["count"].max() == 1:
        warn(
            f"No two trials differ only in {listed(names)}, so nothing is averaged. Make it a "
            "tune.grid_search, under sweep or BasicVariantGenerator(constant_grid_search=True)."
        )
    # A config that lacks a fold, because that trial failed or diverged, may lack the hardest.
    is_short = table["count"] < table["count"].max()
    return table.iloc[np.lexsort((goal.sign * table["mean"].to_numpy(), is_short.to_numpy()))]


def _at_best_iteration(
    results: ResultTable, goal: Goal, config_of: "pd.Series[str]"
) -> pd.DataFrame:
    """By config, its scores at the iteration with the best mean. `config_of` is by trial."""
    rows = results.rows.iloc[np.sort(results.ranked(goal))]
    rows = rows.drop_duplicates(["trial_id", "training_iteration"], keep="last")
    groups = [rows["trial_id"].map(config_of).rename("config"), rows["training_iteration"]]
    table = rows[goal.metric].groupby(groups).agg(["mean", "std", "count"]).reset_index()
    # An iteration that only the luckier folds have reached does not stand for the config.
    order = np.lexsort((goal.sign * table["mean"].to_numpy(), -table["count"].to_numpy()))
    best = table.iloc[order].drop_duplicates("config").set_index("config")
    return best[["mean", "std", "count", "training_iteration"]]


def importances(results: ResultTable, goal: Goal, iteration: int | None) -> "pd.Series[float]":
    rows = _at_equal_budget(results, iteration)
    scores = rows[goal.metric].where(np.isfinite(rows[goal.metric]))
    if "diverged" in rows:
        worst = goal.sign * (goal.sign * scores).max()
        scores = scores.mask(rows["diverged"].eq(True), worst)
    rows = rows[scores.notna()]
    scores = scores.dropna()
    names = [name for name in results.searched if rows[name].map(repr).nunique() > 1]
    if len(rows) < 3 or not names or scores.nunique() < 2:
        raise TuneSGDError(
            "Importances need at least 3 trials that differ in their hyperparameters and scores, "
            f"but {len(rows)} have a {goal.metric} at the same iteration."
        )
    stride = -(-len(rows) // _MOST_TRIALS)
    found = _fanova(rows[names].iloc[::stride], scores.iloc[::stride])
    named = {name.removeprefix("config/"): share for name, share in found.items()}
    title = f"{goal.metric} at iteration {rows['training_iteration'].iloc[0]}"
    return pd.Series(named, name=title, dtype=float)


def _at_equal_budget(results: ResultTable, iteration: int | None) -> pd.DataFrame:
    """Each trial's first row of one iteration. By default, the last that early stopping spared."""
    rows = results.rows
    trials = results.trials
    is_sound = trials["diverged"].ne(True) if "diverged" in trials else True
    ended = trials[trials["status"].eq("TERMINATED") & is_sound]
    if iteration is None:
        reached = (ended if len(ended) else trials)["training_iteration"]
        # After an exploit, a score is no longer the work of one config.
        mutated = rows["training_iteration"].iloc[results.mutations] - 1
        iteration = max(1, int(pd.concat([reached, mutated]).min()))
    rows = rows[rows["training_iteration"] <= iteration]
    at = rows[rows["training_iteration"] == iteration]
    # A trial that ended as it diverged would have been no better later on. But once other bad
    # trials have been stopped, it alone would stand for them all.
    if "diverged" in rows and not ended["training_iteration"].lt(iteration).any():
        at = pd.concat([at, rows[rows["diverged"].eq(True)].assign(training_iteration=iteration)])
    return at.drop_duplicates("trial_id").reset_index(drop=True)


def _fanova(configs: pd.DataFrame, scores: "pd.Series[float]") -> dict[str, float]:
    try:
        import optuna
        import sklearn  # noqa: F401
    except ImportError:
        raise TuneSGDError("Importances need Optuna. Run pip install 'tune_sgd[optuna]'.") from None
    values: dict[str, list[Any]] = {}
    kinds: dict[str, optuna.distributions.BaseDistribution] = {}
    for name in map(str, configs):
        column = configs[name]
        if pd.api.types.is_numeric_dtype(column) and not column.hasnans:
            values[name] = column.astype(float).tolist()
            low = min(values[name])
            high = max(values[name])
            kinds[name] = optuna.distributions.FloatDistribution(low, high, 0 < 20 * low <= high)
        else:
            values[name] = column.map(repr).tolist()
            kinds[name] = optuna.distributions.CategoricalDistribution(sorted(set(values[name])))
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    study = optuna.create_study()
    optuna.logging.set_verbosity(verbosity)
    for number, score in enumerate(scores):
        params = {name: column[number] for name, column in values.items()}
        study.add_trial(optuna.trial.create_trial(params=params, distributions=kinds, value=score))
    evaluator = optuna.importance.FanovaImportanceEvaluator(n_trees=32, seed=0)
    return optuna.importance.get_param_importances(study, evaluator=evaluator)

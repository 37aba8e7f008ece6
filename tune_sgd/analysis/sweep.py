"""Questions about a sweep's records: which row is best, where it came from, what took the time."""

import functools
import itertools
import json
import posixpath
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tune_sgd.analysis.folder import Folder
from tune_sgd.analysis.records import Attempt, Checkpoint, config_frame, origin_of, read_records
from tune_sgd.errors import SettingsError, TuneSGDError
from tune_sgd.storage import history
from tune_sgd.utils.files import is_whole_checkpoint
from tune_sgd.utils.metrics import mode_by_name

_BOOKKEEPING = ("pid", "timestamp", "iterations_since_restore", "time_since_restore", "seed")
_MOST_BINS = 200


class Goal(NamedTuple):
    metric: str
    mode: str

    @property
    def sign(self) -> int:
        """The factor that turns a score into one where lower is better."""
        return 1 if self.mode == "min" else -1


class Sweep:
    """Answers questions about a sweep. A result is named by its row number in `rows`."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.records = read_records(folder)
        self.rows = self.records.history

    @functools.cached_property
    def trials(self) -> pd.DataFrame:
        trials = self.records.trials
        about = pd.DataFrame(trials, columns=["trial_id", "status", "error"])
        last = self.rows.drop_duplicates("trial_id", keep="last").filter(regex="^(?!config/)")
        last = last.astype({"trial_id": about["trial_id"].dtype})
        merged = about.merge(last, how="left", on="trial_id", suffixes=("", "_metric"))
        return pd.concat([merged, config_frame([trial["config"] for trial in trials])], axis=1)

    @functools.cached_property
    def searched(self) -> list[str]:
        """The `config/` columns that have more than one value."""
        configs = config_frame([attempt.config for attempt in self.records.attempts.values()])
        return [str(name) for name in configs if configs[name].map(repr).nunique() > 1]

    @functools.cached_property
    def jumps(self) -> list[int]:
        """The rows that do not go on from the row before: after an exploit or a retry."""
        attempts = [attempt for attempt in self._attempts[0] if attempt.parent is not None]
        return [each.first for each in attempts if self.parent_row(each) != each.first - 1]

    @functools.cached_property
    def mutations(self) -> list[int]:
        """The rows at which a trial has another config than before."""
        return [
            after.first
            for before, after in itertools.pairwise(self._attempts[0])
            if before.trial_id == after.trial_id and repr(before.config) != repr(after.config)
        ]

    def goal(self, metric: str | None, mode: str | None) -> Goal:
        rows = self.rows
        if rows.empty:
            raise TuneSGDError(f"No trial of {self.folder.location} has reported a result.")
        numeric = rows.select_dtypes("number").columns
        known = [name for name in numeric if not name.startswith("config/")]
        defaults = [n for n in (self.folder.metric, "val_loss", "train_loss") if n in known]
        metric = metric or next(iter(defaults), "val_loss")
        if metric not in known:
            shown = listed(self.metric_names(), 60)
            raise SettingsError(f"Unknown metric {metric!r}. These are known: {shown}.")
        if metric == self.folder.metric:
            mode = mode or self.folder.mode
        mode = mode_by_name(metric) if mode is None else mode
        if mode not in ("min", "max"):
            raise SettingsError(
                f"mode={mode!r} cannot be used for {metric!r}. Give 'min' or 'max'."
            )
        return Goal(metric, mode)

    def metric_names(self) -> list[str]:
        numeric = map(str, self.rows.select_dtypes("number").columns)
        return [n for n in numeric if not n.startswith("config/") and n not in _BOOKKEEPING]

    def ranked(self, goal: Goal) -> np.ndarray:
        """The numbers of the rows that have a score, best first."""
        rows = self.rows
        scores = goal.sign * rows[goal.metric].to_numpy(float)
        valid = np.isfinite(scores)
        if "diverged" in rows:
            valid &= ~rows["diverged"].eq(True).to_numpy()
        if not valid.any():
            raise TuneSGDError(f"No result has a finite {goal.metric}: every trial has diverged.")
        numbers = np.flatnonzero(valid)
        return numbers[np.argsort(scores[numbers], kind="stable")]

    def leaders(self, goal: Goal) -> pd.DataFrame:
        """Each trial's best row, best first."""
        ranked = self.ranked(goal)
        firsts = ~self.rows["trial_id"].iloc[ranked].duplicated().to_numpy()
        return self.rows.iloc[ranked[firsts]]

    def best_saved(self, goal: Goal) -> tuple[int, Checkpoint | None, str]:
        """The best row with a checkpoint, else the best row, and what the user should know."""
        ranked, rows = self.ranked(goal), self.rows
        saved: dict[int | None, list[Checkpoint]] = {}
        for checkpoint in self.records.checkpoints:
            saved.setdefault(self._row_of(*checkpoint.origin), []).append(checkpoint)
        fix = "To keep every iteration, pass CheckpointConfig(checkpoint_frequency=1) to Tune."
        if self.folder.has_ledger:
            fix = "sweep keeps the best by its own metric, or all with keep=None."
        for row in ranked[np.isin(ranked, [row for row in saved if row is not None])]:
            for checkpoint in filter(self._is_intact, saved[row]):
                top, score = rows.iloc[ranked[0]], rows[goal.metric].iloc[row]
                if top[goal.metric] == score:
                    return row, checkpoint, ""
                caveat = (
                    f"The best {goal.metric} with a checkpoint is {score:.4g}. Trial "
                    f"{top['trial_id']} reached {top[goal.metric]:.4g} at iteration "
                    f"{top['training_iteration']}, which has none. {fix}"
                )
                return row, checkpoint, caveat
        return ranked[0], None, f"No result with a finite {goal.metric} has a checkpoint. {fix}"

    def _is_intact(self, checkpoint: Checkpoint) -> bool:
        # A restored sweep may write to a folder again, and be killed before it says so.
        try:
            text = self.folder.read(checkpoint.trial_folder, checkpoint.name, history.ORIGIN_FILE)
            path = posixpath.join(self.folder.root, checkpoint.trial_folder, checkpoint.name)
            is_whole = is_whole_checkpoint(self.folder.filesystem, path)
            return is_whole and origin_of(json.loads(text)) == checkpoint.origin
        except (OSError, ValueError):
            return False

    def _row_of(self, attempt_id: str, iteration: int) -> int | None:
        if (attempt := self.records.attempts.get(attempt_id)) is None:
            return None
        own = self._iterations[attempt.first : attempt.first + attempt.count]
        found = np.flatnonzero(own == iteration)
        return attempt.first + int(found[0]) if len(found) else None

    @functools.cached_property
    def _iterations(self) -> np.ndarray:
        return self.rows["training_iteration"].to_numpy()

    @functools.cached_property
    def _attempts(self) -> tuple[list[Attempt], np.ndarray]:
        """The attempts that have rows, in order, and the first row of each."""
        attempts = [attempt for attempt in self.records.attempts.values() if attempt.count]
        return attempts, np.array([attempt.first for attempt in attempts])

    def attempt_of(self, row: int) -> Attempt:
        attempts, firsts = self._attempts
        return attempts[int(np.searchsorted(firsts, row, side="right")) - 1]

    def parent_row(self, attempt: Attempt) -> int | None:
        return None if attempt.parent is None else self._row_of(*attempt.parent)

    def ancestry(self, last_row: int) -> pd.DataFrame:
        numbers: list[int] = []
        row: int | None = last_row
        while row is not None:
            attempt = self.attempt_of(row)
            numbers += range(row, attempt.first - 1, -1)
            row = self.parent_row(attempt)
        return self.rows.iloc[numbers[::-1]].reset_index(drop=True)

    def workers_in_use(self) -> pd.DataFrame:
        """The mean number of busy `workers` and `trials`, by the second at which a bin begins."""
        rows = self.rows.reindex(columns=["timestamp", "time_this_iter_s", "num_workers"]).dropna()
        ends, seconds, workers = rows.to_numpy(float).T
        # Tune stamps a result with the whole second in which it came.
        ends, seconds = ends + 0.5, np.maximum(seconds, 1e-6)
        first = np.floor((ends - seconds).min()) if len(rows) else 0.0
        span = ends.max(initial=first) - first
        width = max(1.0, np.ceil(span / _MOST_BINS))
        edges = np.arange(0, span + width, width)
        moments = np.concatenate([ends - seconds, ends]) - first
        order = np.argsort(moments)

        def mean_of(counts: np.ndarray) -> np.ndarray:
            levels = np.cumsum(np.concatenate([counts, -counts])[order])
            work = np.cumsum(np.append(0, levels[:-1] * np.diff(moments[order])))
            return np.diff(np.interp(edges, moments[order], work)) / width if len(rows) else counts

        means = {"workers": mean_of(workers), "trials": mean_of(np.ones_like(workers))}
        return pd.DataFrame(means, index=edges[:-1])

    def time_spent(self) -> dict[str, float]:
        rows = self.rows

        def total(column: str) -> float:
            return float(rows[column].sum()) if column in rows else 0.0

        training, validation = total("time_train_s"), total("time_val_s")
        return {
            "start-up and restores": total("time_setup_s"),
            "training": training,
            "validation": validation,
            "saving": self.records.saving_s,
            "other": max(0.0, total("time_this_iter_s") - training - validation),
        }


def listed(names: Any, most: int = 10) -> str:
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")

"""`ResultTable`: which result is best, where it came from, and what took the time."""

import bisect
import contextlib
import dataclasses
import functools
import itertools
import json
import posixpath
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tune_sgd.analysis import frames
from tune_sgd.errors import SettingsError, TuneSGDError
from tune_sgd.storage import history
from tune_sgd.storage.folder import Folder
from tune_sgd.storage.history_reader import Attempt, Line, Origin, origin_of, read_attempts
from tune_sgd.utils.files import is_whole_checkpoint
from tune_sgd.utils.metrics import implied_mode

#: In an experiment's folder, the outcome of the last `confirm`.
CONFIRMED_FILE = "tune_sgd_confirmed.json"
_BOOKKEEPING = ("pid", "timestamp", "iterations_since_restore", "time_since_restore", "seed")
_MOST_BINS = 200
#: A dict takes many times the memory of a frame's row, so results are converted as they come.
_ROWS_A_CHUNK = 20_000


class Goal(NamedTuple):
    """A metric, and whether its "min" or its "max" is best."""

    metric: str
    mode: str

    @property
    def sign(self) -> int:
        """The factor that turns a score into one where lower is better."""
        return 1 if self.mode == "min" else -1


class Checkpoint(NamedTuple):
    """A checkpoint's folder, and the result that it was saved from."""

    trial_folder: str
    name: str
    origin: Origin


class ResultTable:
    """All results in an experiment's folder. A result is named by its row number in `rows`."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.states: list[frames.TrialState] = []
        self._attempts: list[Attempt] = []
        #: By attempt's id, the numbers of its rows.
        self._spans: dict[str, range] = {}
        self._checkpoints: list[Checkpoint] = []
        self._saving_s = 0.0
        chunks = self._read()
        self._configs = frames.config_frame([attempt.config for attempt in self._attempts])
        counts = [len(self._spans[attempt.id]) for attempt in self._attempts]
        self.rows = frames.history_frame(chunks, self._configs, counts)
        self._iterations = self.rows["training_iteration"].to_numpy()
        self._attempts = [attempt for attempt in self._attempts if self._spans[attempt.id]]
        self._first_rows = [self._spans[attempt.id].start for attempt in self._attempts]
        self.read_confirmation()

    def _read(self) -> list[pd.DataFrame]:
        """Reads every trial's history, and returns the results in chunks."""
        chunks = []
        rows: list[Line] = []
        total = 0
        known = {trial.state["trial_id"] for trial in self.folder.trials if trial.state}
        for trial in sorted(self.folder.trials, key=lambda t: t.state.get("trial_id", t.name)):
            attempts = read_attempts(self.folder, trial)
            first = attempts[0] if attempts and not trial.state else None
            if first and (first.trial_id in known or first.id in self._spans):
                continue  # The user's copy of a trial's folder.
            saves = [save for attempt in attempts for save in attempt.saves]
            self._saving_s += sum(save["time_s"] for save in saves)
            for name, origin in {save["name"]: origin_of(save["of"]) for save in saves}.items():
                if origin is not None and name in trial.entries:
                    self._checkpoints.append(Checkpoint(trial.name, name, origin))
            for attempt in attempts:
                self._spans[attempt.id] = range(total, total + len(attempt.results))
                total += len(attempt.results)
                rows += attempt.results
                self._attempts.append(dataclasses.replace(attempt, results=[], saves=[]))
            last = attempts[-1] if attempts else None
            self.states.append(frames.state_of(self.folder, trial, last))
            if len(rows) >= _ROWS_A_CHUNK:
                chunks.append(pd.DataFrame(rows))
                rows = []
        return [*chunks, pd.DataFrame(rows)] if rows else chunks

    @functools.cached_property
    def trials(self) -> pd.DataFrame:
        return frames.trials_frame(self.states, self.rows)

    @functools.cached_property
    def searched(self) -> list[str]:
        """The `config/` columns that have more than one value."""
        return [str(name) for name in self._configs if self._configs[name].map(repr).nunique() > 1]

    @functools.cached_property
    def jumps(self) -> list[int]:
        """The rows that do not go on from the row before: after an exploit or a retry."""
        starts = zip(self._attempts, self._first_rows, strict=True)
        return [row for each, row in starts if each.parent and self._row_of(each.parent) != row - 1]

    @functools.cached_property
    def mutations(self) -> list[int]:
        """The rows at which a trial has another config than before."""
        return [
            self._spans[after.id].start
            for before, after in itertools.pairwise(self._attempts)
            if before.trial_id == after.trial_id and repr(before.config) != repr(after.config)
        ]

    def goal(self, metric: str | None, mode: str | None) -> Goal:
        """The goal with its defaults filled in. Raises unless the results have the metric."""
        if self.rows.empty:
            raise TuneSGDError(f"No trial of {self.folder.location} has reported a result.")
        known = self.metric_names(without=())
        defaults = [n for n in (self.folder.metric, "val_loss", "train_loss") if n in known]
        metric = metric or next(iter(defaults), "val_loss")
        is_hyperparameter = metric.startswith("config/") and metric in self.rows.select_dtypes(
            "number"
        )
        if metric not in known and not is_hyperparameter:
            shown = listed(self.metric_names(), 60)
            guess = f" Did you mean 'config/{metric}'?" * (f"config/{metric}" in self.rows)
            raise SettingsError(f"Unknown metric {metric!r}.{guess} These are known: {shown}.")
        if metric == self.folder.metric:
            mode = mode or self.folder.mode
        mode = implied_mode(metric) if mode is None else mode
        if mode not in ("min", "max"):
            raise SettingsError(
                f"mode={mode!r} cannot be used for {metric!r}. Give 'min' or 'max'."
            )
        return Goal(metric, mode)

    def metric_names(self, without: tuple[str, ...] = _BOOKKEEPING) -> list[str]:
        numeric = map(str, self.rows.select_dtypes("number").columns)
        return [n for n in numeric if not n.startswith("config/") and n not in without]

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

    def confirmed(self, goal: Goal) -> list[dict[str, Any]]:
        """The configs that `confirm` has ranked, each with its `row`. Empty after a new best."""
        stored = self.confirmation
        if [stored.get("metric"), stored.get("mode")] != [*goal]:
            return []
        if self.rows[goal.metric].iloc[self.ranked(goal)[0]] != stored["best_score"]:
            return []
        configs = [
            each | {"row": self._row_of(tuple(each["origin"]))} for each in stored["configs"]
        ]
        return [] if any(each["row"] is None for each in configs) else configs

    def read_confirmation(self) -> None:
        self.confirmation: dict[str, Any] = {}
        with contextlib.suppress(FileNotFoundError):
            self.confirmation = json.loads(self.folder.read(CONFIRMED_FILE))

    def winner(self, goal: Goal) -> int:
        """The best row of the config that `confirm` has found best, or else the best of all."""
        confirmed = self.confirmed(goal)
        return int(confirmed[0]["row"] if confirmed else self.ranked(goal)[0])

    def best_saved(self, goal: Goal) -> tuple[int, Checkpoint | None, str]:
        """The winner's row with a checkpoint, else its row, and what the user should know."""
        ranked = self.ranked(goal)
        if (winner := self.winner(goal)) == ranked[0]:
            return self._best_saved_of(ranked, goal)
        config = repr(self.attempt_of(winner).config)
        own = np.array([row for row in ranked if repr(self.attempt_of(row).config) == config])
        row, checkpoint, caveat = self._best_saved_of(own, goal)
        lacking = "The config that confirm found best has no checkpoint left. refit trains it."
        return row, checkpoint, caveat if checkpoint else lacking

    def _best_saved_of(self, ranked: np.ndarray, goal: Goal) -> tuple[int, Checkpoint | None, str]:
        saved: dict[int | None, list[Checkpoint]] = {}
        for checkpoint in self._checkpoints:
            saved.setdefault(self._row_of(checkpoint.origin), []).append(checkpoint)
        fix = "To keep every iteration, pass CheckpointConfig(checkpoint_frequency=1) to Tune."
        if self.folder.ledger is not None:
            fix = "sweep keeps the best by its own metric, or all with keep=None."
        for row in ranked[np.isin(ranked, [row for row in saved if row is not None])]:
            for checkpoint in filter(self._is_intact, saved[row]):
                top = self.rows.iloc[ranked[0]]
                score = self.rows[goal.metric].iloc[row]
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

    def _row_of(self, origin: Origin | None) -> int | None:
        if origin is None or origin[0] not in self._spans:
            return None
        span = self._spans[origin[0]]
        found = np.flatnonzero(self._iterations[span.start : span.stop] == origin[1])
        return span[found[0]] if len(found) else None

    def attempt_of(self, row: int) -> Attempt:
        return self._attempts[bisect.bisect(self._first_rows, row) - 1]

    def ancestry(self, last_row: int) -> pd.DataFrame:
        """The rows that produced the weights of `last_row`, oldest first."""
        numbers: list[int] = []
        row: int | None = last_row
        while row is not None:
            attempt = self.attempt_of(row)
            numbers += range(row, self._spans[attempt.id].start - 1, -1)
            row = self._row_of(attempt.parent)
        return self.rows.iloc[numbers[::-1]]

    def in_order_of_arrival(self) -> np.ndarray:
        """The numbers of all rows. Tune's own timestamps have only whole seconds."""
        events = self.folder.ledger.events if self.folder.ledger else []
        saves = [(e["id"], e["result"].get("training_iteration")) for e in events if "result" in e]
        places = {save: place for place, save in enumerate(saves)}
        keys = zip(self.rows["trial_id"], self._iterations, strict=True)
        in_ledger = [places.get(key, len(saves)) for key in keys]
        seconds = self.rows.reindex(columns=["timestamp"])["timestamp"].to_numpy(float)
        return np.lexsort((self._iterations, seconds, np.array(in_ledger)))

    def workers_in_use(self) -> pd.DataFrame:
        """The mean number of busy `workers` and `trials`, by the second at which a bin begins."""
        rows = self.rows.reindex(columns=["timestamp", "time_this_iter_s", "num_workers"]).dropna()
        ends, seconds, workers = rows.to_numpy(float).T
        # Tune stamps a result with the whole second in which it came.
        ends = ends + 0.5
        seconds = np.maximum(seconds, 1e-6)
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
        def total(column: str) -> float:
            return float(self.rows[column].sum()) if column in self.rows else 0.0

        seconds = {"training": total("time_train_s"), "validation": total("time_val_s")}
        return {
            "start-up and restores": total("time_setup_s"),
            **seconds,
            "saving": self._saving_s,
            "other": max(0.0, total("time_this_iter_s") - sum(seconds.values())),
        }


def listed(names: Iterable[str], most: int = 10) -> str:
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")

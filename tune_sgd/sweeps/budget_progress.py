"""The progress of a search by budget, in iterations or in seconds."""

import sys
import time

from tqdm import tqdm

from tune_sgd.storage.ledger import TrialRecord
from tune_sgd.sweeps.adaptive_study import AdaptiveStudy
from tune_sgd.sweeps.progress import Progress

#: Where there is no terminal. A line for each trial would be hundreds.
_LINES = 10


class BudgetProgress(Progress):
    """Counts the budget if the search has one, and otherwise `time_budget_s`."""

    def __init__(self, study: AdaptiveStudy, time_budget_s: float | None, is_shown: bool) -> None:
        self._study = study
        self._counts_seconds = study.plan.budget is None
        self._unit = "s" if self._counts_seconds else "iterations"
        total = study.plan.budget or round(time_budget_s or 0) or 1
        done = 0 if self._counts_seconds else study.search.spent
        super().__init__(total, done, study.plan.metric, is_shown)
        self._first = done
        self._start = time.monotonic()
        self._has_begun = False

    def add_iteration(self, trial_id: str, seconds: float) -> None:
        # What came before the first iteration is start-up, which does not repeat.
        if not self._has_begun and not self._counts_seconds:
            self._start = time.monotonic()
        self._has_begun = True

    def show_best(self, best: float | None) -> None:
        super().show_best(best)
        self._refresh()

    def show_end(self, trial: TrialRecord, total: int | None = None) -> None:
        self._refresh()
        if trial.error is not None:
            self._show_error(trial.id, trial.error)

    def _refresh(self) -> None:
        passed_s = time.monotonic() - self._start
        before = self._done
        done = int(passed_s) if self._counts_seconds else self._study.search.spent
        self._done = min(done, self._total)
        pace = 1 if self._counts_seconds else passed_s / max(1, self._done - self._first - 1)
        left = tqdm.format_interval(pace * (self._total - self._done)) if passed_s > 0.1 else "?"
        self._bar.set_description_str(left, refresh=False)
        self._bar.update(self._done - before)
        is_due = self._done * _LINES // self._total > before * _LINES // self._total
        if self._prints_lines and is_due:
            start = f"[{self._done}/{self._total} {self._unit}] {len(self._study.ledger.trials)}"
            parts = [f"{start} trials", self._best, f"{left} left"]
            print("; ".join(filter(None, parts)), file=sys.stderr, flush=True)

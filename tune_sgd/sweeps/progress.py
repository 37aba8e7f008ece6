"""A sweep's progress: a bar on a terminal, and otherwise a line for each trial that ends."""

import collections
import re
import statistics
import sys
import time

from tqdm import tqdm

from tune_sgd.storage.ledger import TrialRecord
from tune_sgd.utils.metrics import score_of


def _is_notebook() -> bool:
    shell = getattr(sys.modules.get("IPython"), "get_ipython", bool)()
    return hasattr(shell, "kernel")


class TimeLeft:
    """Estimates the time left by iterations, so that running and paused trials count too."""

    def __init__(self) -> None:
        #: When the first iteration began. What came before is start-up, which does not repeat.
        self._start: float | None = None
        #: This call's iterations, of each unfinished trial and of each one that has ended.
        self._unfinished: collections.Counter[str] = collections.Counter()
        self._ended: list[int] = []

    def add_iteration(self, trial_id: str, seconds: float) -> None:
        if self._start is None:
            self._start = time.monotonic() - seconds
        self._unfinished[trial_id] += 1

    def end_trial(self, trial_id: str) -> None:
        self._ended.append(self._unfinished.pop(trial_id, 0))

    def seconds(self, trials_left: int) -> float | None:
        """The time left, or None until a trial has ended with a result."""
        if self._start is None or not any(self._ended):
            return None
        begun = self._unfinished.total()
        to_come = max(0.0, statistics.fmean(self._ended) * trials_left - begun)
        return to_come * (time.monotonic() - self._start) / (begun + sum(self._ended))


class Progress:
    """Shows the trials' ends, the best score, the time left, and each kind of error once."""

    _unit = "trials"

    def __init__(
        self, total: int, done: int, metric: str, is_shown: bool, may_stop_early: bool = False
    ) -> None:
        self._total = total
        self._done = done
        self._metric = metric
        self._best = ""
        self._time_left = TimeLeft()
        #: A scheduler lets the first trials run to their end, so they say little of the others.
        self._is_upper_bound = may_stop_early
        # A notebook redraws a line as a terminal does.
        is_terminal = getattr(sys.stderr, "isatty", bool)() or _is_notebook()
        self._prints_lines = is_shown and not is_terminal
        self._bar = tqdm(
            total=total,
            initial=done,
            desc="?",
            disable=not (is_shown and is_terminal),
            bar_format="{n}/{total} " + self._unit + " |{bar}| {desc} left{postfix}",
        )
        self._errors: dict[str, list[str]] = {}

    def add_iteration(self, trial_id: str, seconds: float) -> None:
        self._time_left.add_iteration(trial_id, seconds)

    def show_best(self, best: float | None) -> None:
        text = self._best if best is None else f"best {self._metric} {best:.4g}"
        if text != self._best:
            self._best = text
            self._bar.set_postfix_str(text)

    def show_end(self, trial: TrialRecord, total: int | None = None) -> None:
        """`total` is the number of trials now, since a command may add one."""
        self._total = total or self._total
        self._bar.total = self._total
        self._done += 1
        self._time_left.end_trial(trial.id)
        seconds = self._time_left.seconds(self._total - self._done)
        left = "?" if seconds is None else tqdm.format_interval(seconds)
        self._is_upper_bound &= trial.end != "stopped"
        if seconds and self._is_upper_bound:
            left = f"up to {left}"
        self._bar.set_description_str(left, refresh=False)
        self._bar.update()
        if trial.error is not None:
            self._show_error(trial.id, trial.error)
        if not self._prints_lines:
            return
        end = trial.outcome or "finished"
        parts = [f"[{self._done}/{self._total}] {trial.id} {end} at iteration {trial.iteration}"]
        if (score := score_of(trial.result, self._metric)) is not None:
            parts[0] += f" with {self._metric} {score:.4g}"
        parts += [self._best, f"{left} left"]
        print("; ".join(filter(None, parts)), file=sys.stderr, flush=True)

    def close(self) -> None:
        self._bar.close()
        for first, *others in self._errors.values():
            if others:
                print(
                    f"{len(others)} more failed with the error of trial {first}.", file=sys.stderr
                )

    def _show_error(self, trial_id: str, error: str) -> None:
        # Ranks, shapes and values differ between repeats of one error.
        kind = re.sub(r"\d[\d.e-]*", "", error.partition("\n")[0])
        self._errors.setdefault(kind, []).append(trial_id)
        if len(self._errors[kind]) == 1:
            tqdm.write(f"Trial {trial_id} failed. {error}", file=sys.stderr)

"""A sweep's progress: a bar on a terminal, and otherwise a line for each trial that ends."""

import re
import sys
import time

from tqdm import tqdm

from tune_sgd.ledger import TrialRecord
from tune_sgd.metrics import score_of

_ENDS = {"limit": "finished", "done": "finished", "stopped": "stopped early", "failed": "failed"}


class Progress:
    def __init__(self, total: int, done: int, metric: str, is_shown: bool) -> None:
        self._total, self._done, self._done_before = total, done, done
        self._metric, self._start, self._best = metric, time.monotonic(), ""
        is_terminal = getattr(sys.stderr, "isatty", bool)()
        self._prints_lines = is_shown and not is_terminal
        self._bar = tqdm(
            total=total,
            initial=done,
            disable=not (is_shown and is_terminal),
            smoothing=0,
            bar_format="{n}/{total} trials |{bar}| {remaining} left{postfix}",
        )
        self._errors: dict[str, list[str]] = {}

    def show_best(self, best: float | None) -> None:
        if best is not None and (text := f"best {self._metric} {best:.4g}") != self._best:
            self._best = text
            self._bar.set_postfix_str(text)

    def show_end(self, trial: TrialRecord) -> None:
        self._done += 1
        self._bar.update()
        if trial.error is not None:
            self._show_error(trial.id, trial.error)
        if not self._prints_lines:
            return
        end = "diverged" if trial.result.get("diverged") else _ENDS[trial.end or "done"]
        parts = [f"[{self._done}/{self._total}] {trial.id} {end} at iteration {trial.iteration}"]
        if (score := score_of(trial.result, self._metric)) is not None:
            parts[0] += f" with {self._metric} {score:.4g}"
        each_s = (time.monotonic() - self._start) / (self._done - self._done_before)
        parts += [self._best, f"{tqdm.format_interval(each_s * (self._total - self._done))} left"]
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

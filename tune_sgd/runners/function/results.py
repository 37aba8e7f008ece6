"""`Results`: turning the loop's reports into Tune's results."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from tune_sgd.errors import SettingsError, warn
from tune_sgd.runners.function.loop import Loop
from tune_sgd.runners.function.reports import by_tune_name
from tune_sgd.runners.function.settings import NO_METRIC, NOTHING_NEW, UNREPORTED
from tune_sgd.settings.spec import TrialInfo
from tune_sgd.training import health, results
from tune_sgd.utils.metrics import declared, loss_diverged, worst_by_name

#: How long a loop may go without its first result until it warns. One with no end fails at ten
#: times as long, since Tune can stop a trial only at a result.
_PATIENCE = {"epoch": 10, "global_step": 1000}


class Results:
    def __init__(self, loop: Loop, trial: TrialInfo, worst: Mapping[str, float]) -> None:
        self._loop, self._state, self._comm = loop, loop.prepared.state, loop.prepared.comm
        self._trial, self._worst = trial, worst
        self._required = tuple(key for key in trial.metrics if key not in results.FACTS)
        #: Of the last result: its metrics and trial, its epoch and step, and how far those moved.
        self._last: dict[str, Any] = {}
        self._last_trial = ""
        self._moment = self._stride = (0, 0)
        self._samples = self._skipped = 0

    @property
    def is_due(self) -> bool:
        return self._loop.reports.has(self._required)

    def check_silence(self) -> None:
        """Called whenever the loop goes on with no result."""
        if self._last or (unit := self._loop.unit) is None:
            return
        count = getattr(self._state.position, unit)
        if count == 10 * _PATIENCE[unit] and self._loop.limit is None:
            raise SettingsError(f"{self._silence()} If that is meant, give the loop its length.")
        if count == _PATIENCE[unit] and not self._comm.rank:
            warn(self._silence())

    def take(self, has_returned: bool, elapsed_s: float) -> dict[str, Any]:
        """Collective. The pending reports as a result."""
        loop, state, position = self._loop, self._state, self._state.position
        is_repeat = not loop.reports.pending and self._last_trial == self._trial.id
        metrics = self._final_metrics() if has_returned else loop.reports.pending
        loop.reports.pending, models = {}, loop.prepared.strategy.models
        samples, self._samples = self._samples, loop.reports.counts.trained[1]
        own = health.weight_norms(models), self._samples - samples
        norms, counts = zip(*self._comm.gather(own), strict=True)
        losses = ("val_loss",) if self._scales_loss() else ("val_loss", "train_loss", "loss")
        finite = health.weights_are_finite(norms, models)
        state.diverged = not finite or any(loss_diverged(metrics.get(key)) for key in losses)
        state.metric_keys.update(dict.fromkeys(by_tune_name(metrics)))
        self._stride = position.epoch - self._moment[0], position.global_step - self._moment[1]
        self._moment = position.epoch, position.global_step
        self._last, self._last_trial = metrics, self._trial.id
        facts = self._facts(sum(counts), elapsed_s, has_returned)
        if state.diverged:
            return self._sentinels() | facts
        return facts | metrics | ({NOTHING_NEW: True} if is_repeat else {})

    def skip(self) -> dict[str, Any]:
        """A diverged trial's next result. The counters advance, so that it gets to its end."""
        loop, position = self._loop, self._state.position
        position.epoch += max(self._stride[0], loop.unit == "epoch")
        position.global_step += max(self._stride[1], loop.unit == "global_step")
        self._skipped += 1
        done = self._skipped >= results.MOST_SKIPPED
        if loop.unit is not None and loop.limit is not None:
            setattr(position, loop.unit, min(getattr(position, loop.unit), loop.limit))
            done = getattr(position, loop.unit) == loop.limit
        return self._sentinels() | self._facts(0, 0.0, done or loop.was_left or not loop.is_open)

    def state_dict(self) -> dict[str, Any]:
        return {"metrics": self._last, "trial": self._last_trial, "stride": self._stride}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """After the position and the counts have been loaded."""
        self._last, self._last_trial = saved["metrics"], saved["trial"]
        self._stride, position = saved["stride"], self._state.position
        self._moment = position.epoch, position.global_step
        self._samples = self._loop.reports.counts.trained[1]

    def _final_metrics(self) -> dict[str, Any]:
        pending = self._loop.reports.pending
        if not pending and not self._last:
            raise SettingsError(
                "The function returned without reporting anything, so Tune has no score for it. "
                "Call trial.report(val_loss=...) in its loop, in place of any tune.report."
            )
        missing = [key for key in self._required if key not in by_tune_name(pending)]
        ahead = self._state.position.global_step - self._moment[1]
        if self._comm.rank == 0 and missing and not self._last:
            warn(f"{self._silence()} It is NaN in this trial's result.")
        elif self._comm.rank == 0 and ahead and (missing or not pending):
            warn(
                f"The function trained for {ahead} steps after its last result, so the final "
                "checkpoint is not the model that was scored. Report once more after the loop."
            )
        last = by_tune_name(self._last)
        never = {UNREPORTED: missing} if missing and not self._last else {}
        return (pending or self._last) | {key: last.get(key, math.nan) for key in missing} | never

    def _silence(self) -> str:
        reported = by_tune_name(self._loop.reports.pending)
        missing = [key for key in self._required if key not in reported]
        if not reported:
            return "The loop has not called trial.report, so Tune can neither score nor stop it."
        return (
            f"{NO_METRIC} {missing} is reported, with no gradients left unapplied. The function "
            f"has reported {[*reported]}."
        )

    def _scales_loss(self) -> bool:
        """A loss scaler recovers from a loss that has overflowed."""
        others = self._loop.prepared.others
        return any(isinstance(each, torch.amp.GradScaler) and each.is_enabled() for each in others)

    def _sentinels(self) -> dict[str, float]:
        keys = [*self._state.metric_keys, *self._required]
        return {key: declared(self._worst, key, worst_by_name(key)) for key in keys}

    def _facts(self, samples: int, elapsed_s: float, done: bool) -> dict[str, Any]:
        evaluation_s, self._loop.evaluation_s = self._loop.evaluation_s, 0.0
        return results.facts(self._state, samples, elapsed_s, evaluation_s, done)

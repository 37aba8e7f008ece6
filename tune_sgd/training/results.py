"""`ResultBuilder`: what a result holds, when a trial has diverged, and what it then reports."""

import math
import re
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from tune_sgd.distributed.communicator import Communicator
from tune_sgd.errors import SettingsError, warn
from tune_sgd.settings.spec import TrialInfo
from tune_sgd.utils.metrics import (
    NOTHING_NEW,
    UNREPORTED,
    by_tune_name,
    declared,
    loss_diverged,
    worst_value,
)

Result = dict[str, Any]
#: Tune or the trial would overwrite these keys, or act on them.
RESERVED = ("config", "diverged", "done", "training_iteration", "trial_id")
#: The keys that a result has without being reported.
_FACTS = (
    *("epoch", "global_step", "lr", "num_workers", "seed", "train_samples", "samples_per_s"),
    *("time_train_s", "time_val_s", "time_setup_s", "restarts", "diverged"),
)
#: A diverged trial cannot reach a `break`, so it ends after this many results at the latest.
_MOST_SKIPPED = 1000


class Moment(NamedTuple):
    """How far a run has come, as its loop counts."""

    epoch: float = 0
    global_step: float = 0


class Work(NamedTuple):
    """What the ranks together have done for one result."""

    moment: Moment
    samples: int = 0
    training_s: float = 0.0
    evaluation_s: float = 0.0


class LossKeys(NamedTuple):
    """Patterns for a runner's main losses. Any other may be NaN for a harmless reason."""

    training: str = "(train_)?loss"
    held_out: str = "val_loss"


def facts(work: Work, comm: Communicator, seed: int, options: Mapping[str, Any]) -> Result:
    """The keys of a result that the user does not report. `options` are the optimizer's."""
    return {
        **work.moment._asdict(),
        **options,
        "num_workers": comm.size,
        "backend": comm.backend,
        "seed": seed,
        "train_samples": work.samples,
        "samples_per_s": work.samples / work.training_s if work.training_s else 0.0,
        "time_train_s": work.training_s,
        "time_val_s": work.evaluation_s,
    }


class ResultBuilder:
    """Turns one rank's metrics into results, by the same rules for every kind of trial.

    A runner calls `judge` and then `build`. If its loop can end by itself, it calls `take` in
    place of `build`, and `skip` once the trial has diverged.
    """

    def __init__(self, trial: TrialInfo, rank: int, losses: LossKeys | None = None) -> None:
        self.diverged = False
        #: Every key reported so far, in order. Tune ends a sweep at a result that lacks its metric.
        self.keys: dict[str, None] = {}
        #: The sweep's metrics that the user must report.
        self.required = [key for key in trial.metrics if key not in _FACTS]
        #: For a diverged trial: the user's own values, and each metric's mode where it is known.
        self.worst: Mapping[str, float] = {}
        self.modes = {key: mode for key, mode in trial.metrics.items() if mode}
        #: Set if a loss scaler is in use, which recovers from a training loss that overflowed.
        self.may_overflow = False
        #: Set if a checkpoint also holds the weights that gave the latest score.
        self.keeps_scored_weights = False
        #: Each metric's latest value, and the moment of the last result.
        self.latest: Result = {}
        self.moment = Moment()
        self._stride = Moment()
        self._skipped = 0
        self._trial_id = trial.id
        #: The trial that gave the last result. A clone has another id.
        self._last_trial_id = ""
        self._rank = rank
        self._losses = losses or LossKeys()

    def note_keys(self, metrics: Mapping[str, Any]) -> None:
        self.keys.update(dict.fromkeys(by_tune_name(metrics)))

    def judge(self, weights_are_finite: bool, *ranks: Mapping[str, Any]) -> None:
        """Decides whether the trial has diverged. `ranks` has the metrics of one rank or of all."""
        has_blown = any(self._has_blown(*item) for each in ranks for item in each.items())
        self.diverged = not weights_are_finite or has_blown

    def build(self, metrics: Mapping[str, Any], facts: Mapping[str, Any]) -> Result:
        """A key that `metrics` lacks this time is NaN, so that nothing stale is repeated as new."""
        self.note_keys(metrics)
        if self.diverged:
            worst = {key: self._worst_of(key) for key in (*self.keys, *self.required)}
            return {**worst, **facts, "diverged": True}
        metrics = self._with_plain_scores(metrics)
        reported = by_tune_name(metrics)
        missing = {key: math.nan for key in self.keys if key not in reported}
        return {**missing, **facts, **metrics, "diverged": False}

    def take(self, metrics: Result, facts: Result, done: bool, is_news: bool) -> Result:
        """As `build`, for a loop that may be `done`. Without news, Tune keeps its last row."""
        metrics = self._with_plain_scores(metrics)
        before = self.moment
        self.moment = Moment(facts["epoch"], facts["global_step"])
        self._stride = Moment(*(now - then for now, then in zip(self.moment, before, strict=True)))
        is_repeat = not is_news and self._last_trial_id == self._trial_id
        self._last_trial_id = self._trial_id
        if done and not self.diverged:
            self.note_keys(metrics)
            result = {**facts, **self._final(metrics), "diverged": False}
            result |= {NOTHING_NEW: True} if is_repeat else {}
        else:
            result = self.build(metrics, facts)
        self.latest = self.latest | metrics
        return result | {"done": done}

    def skip(self, limit: Moment) -> bool:
        """Advances a diverged trial's `moment` as training would, and says if that ends it."""
        counts = []
        for now, stride, most in zip(self.moment, self._stride, limit, strict=True):
            counts.append(min(now + (stride or most < math.inf), most))
        self.moment = Moment(*counts)
        self._skipped += 1
        is_over = any(now >= most for now, most in zip(self.moment, limit, strict=True))
        return is_over or self._skipped >= _MOST_SKIPPED

    def state_dict(self) -> dict[str, Any]:
        """What `take` remembers. `diverged` and `keys` are among a checkpoint's common fields."""
        return {
            "metrics": self.latest,
            "trial": self._last_trial_id,
            "moment": tuple(self.moment),
            "stride": tuple(self._stride),
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.latest = saved["metrics"]
        self._last_trial_id = saved["trial"]
        self.moment = Moment(*saved["moment"])
        self._stride = Moment(*saved["stride"])

    def _has_blown(self, key: str, value: Any) -> bool:
        """A score that is NaN is only missing, as in an epoch without validation."""
        if not loss_diverged(value):
            return False
        if re.fullmatch(self._losses.training, key):
            return not (self.may_overflow or (key in self.required and math.isnan(value)))
        return bool(re.fullmatch(self._losses.held_out, key)) and not math.isnan(value)

    def _with_plain_scores(self, metrics: Mapping[str, Any], prefix: str = "") -> Result:
        """Tune's schedulers and searchers need each of the sweep's metrics as one number."""
        plain = dict(metrics)
        for key, value in metrics.items():
            if f"{prefix}{key}" in self.required:
                plain[key] = _as_score(f"{prefix}{key}", value)
            elif isinstance(value, dict):
                plain[key] = self._with_plain_scores(value, f"{prefix}{key}/")
        return plain

    def _worst_of(self, key: str) -> float:
        return declared(self.worst, key, worst_value(key, self.modes.get(key)))  # type: ignore[no-any-return]

    def _final(self, metrics: Result) -> Result:
        """Tune ranks trials by their last row, so that row has each key's latest value."""
        earlier = by_tune_name(self.latest)
        missing = [key for key in self.required if key not in by_tune_name(metrics)]
        never = [key for key in missing if key not in earlier]
        steps = self._stride.global_step
        is_stale = steps and (missing or (earlier and not metrics))
        if never and not self._rank:
            warn(
                f"Training ended without reporting {never}, so that is NaN in the result. It "
                f"reported {[*self.keys]}."
            )
        elif is_stale and not self.keeps_scored_weights and not self._rank:
            warn(
                f"Training took {steps} steps after its last score, so the final checkpoint is not "
                "the model that was scored. End on an evaluation, and report it."
            )
        final = self.latest | metrics | {key: earlier.get(key, math.nan) for key in missing}
        return final | ({UNREPORTED: never} if never else {})


def _as_score(key: str, value: Any) -> float:
    while isinstance(value, list) and len(value) == 1:
        (value,) = value
    if value is None:
        return math.nan
    if not isinstance(value, int | float):
        raise SettingsError(
            f"The sweep's metric {key!r} is {reprlib.repr(value)}, by which trials cannot be "
            "ranked. Report one number, such as its mean."
        )
    return value

"""`Results`: turning what a framework has logged into Tune's results."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from tune_sgd.errors import SettingsError, warn
from tune_sgd.runners.function.settings import NOTHING_NEW, UNREPORTED
from tune_sgd.settings.spec import TrialInfo
from tune_sgd.training import health, results
from tune_sgd.training.state import TrainState
from tune_sgd.utils.metrics import declared, loss_diverged, worst_by_name

#: The keys of a main loss. Another may be NaN for a harmless reason, such as an empty mask.
_HELD_OUT_LOSS = re.compile(r"(val|valid|validation|eval)[_/]loss(_epoch)?(/dataloader_idx_\d+)?")
_TRAINING_LOSS = re.compile(r"(train[_/])?loss(_epoch|_step)?")


class Moment(NamedTuple):
    epoch: float
    global_step: float


class Results:
    def __init__(self, state: TrainState, trial: TrialInfo, worst: Mapping[str, float]) -> None:
        #: The training samples, and the seconds of evaluation, since the last result.
        self.samples, self.evaluation_s = 0, 0.0
        #: Whether a loss scaler is in use, which recovers from a training loss that overflowed.
        self.may_overflow = False
        self._state, self._trial, self._worst = state, trial, worst
        self._required = [key for key in trial.metrics if key not in results.FACTS]
        #: Each key's latest value, and the trial that reported last.
        self._latest: dict[str, Any] = {}
        self._last_trial = ""
        self._moment = self._stride = Moment(0, 0)
        self._skipped = 0

    def take(
        self, logged: Mapping[str, Any], moment: Moment, done: bool, elapsed_s: float
    ) -> dict[str, Any]:
        """Collective. `logged` is what is new since the last result."""
        state, models = self._state, self._state.strategy.models
        for key in logged.keys() & results.RESERVED:
            raise SettingsError(f"A metric cannot be named {key!r}. Log it under another name.")
        ranks = state.strategy.comm.gather((health.weight_norms(models), self._has_blown(logged)))
        norms, blown = zip(*ranks, strict=True)
        state.diverged = not health.weights_are_finite(norms, models) or any(blown)
        state.metric_keys.update(dict.fromkeys(logged))
        ahead = moment.global_step - self._moment.global_step
        is_repeat = done and not (ahead or logged) and self._last_trial == self._trial.id
        self._stride, self._moment = Moment(moment.epoch - self._moment.epoch, ahead), moment
        self._latest, self._last_trial = self._latest | dict(logged), self._trial.id
        facts = self._facts(elapsed_s, done)
        if state.diverged:
            return self._sentinels() | facts
        if not done:
            # NaN, not the last value: nothing stale is repeated as new.
            return dict.fromkeys(state.metric_keys, math.nan) | facts | dict(logged)
        return facts | self._final(logged, ahead) | ({NOTHING_NEW: True} if is_repeat else {})

    def skip(self, limit: Moment) -> dict[str, Any]:
        """A diverged trial's next result. The counters advance, so that it gets to its end."""
        parts = zip(self._moment, self._stride, limit, strict=True)
        self._moment = Moment(*(min(now + stride, most) for now, stride, most in parts))
        self._skipped += 1
        is_over = any(now >= most for now, most in zip(self._moment, limit, strict=True))
        return self._sentinels() | self._facts(0, is_over or self._skipped >= results.MOST_SKIPPED)

    def state_dict(self) -> dict[str, Any]:
        moments = {"moment": tuple(self._moment), "stride": tuple(self._stride)}
        return {"metrics": self._latest, "trial": self._last_trial, **moments}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._latest, self._last_trial = saved["metrics"], saved["trial"]
        self._moment, self._stride = Moment(*saved["moment"]), Moment(*saved["stride"])

    def _has_blown(self, logged: Mapping[str, Any]) -> bool:
        return any(
            loss_diverged(value)
            for key, value in logged.items()
            if _HELD_OUT_LOSS.fullmatch(key)
            or (key in self._required and "loss" in key and not _TRAINING_LOSS.fullmatch(key))
            or (_TRAINING_LOSS.fullmatch(key) and not self.may_overflow)
        )

    def _final(self, logged: Mapping[str, Any], ahead: float) -> dict[str, Any]:
        """Tune ranks trials by their last row, so that one has each key's latest value."""
        missing = [key for key in self._required if key not in logged]
        never = [key for key in missing if key not in self._latest]
        if missing and ahead and not self._state.strategy.comm.rank:
            warn(
                f"The trainer ended without logging {never}, so that is NaN in the result. It "
                f"logged {[*self._latest]}."
                if never
                else f"The trainer took {ahead} steps after it last logged {missing}, so the "
                "final checkpoint is not the model that was scored. End on an evaluation."
            )
        unreported = {UNREPORTED: never} if never else {}
        return dict.fromkeys(never, math.nan) | self._latest | unreported

    def _sentinels(self) -> dict[str, float]:
        keys = [*self._state.metric_keys, *self._required]
        return {key: declared(self._worst, key, worst_by_name(key)) for key in keys}

    def _facts(self, elapsed_s: float, done: bool) -> dict[str, Any]:
        facts = results.facts(self._state, self.samples, elapsed_s, self.evaluation_s, done)
        self.samples, self.evaluation_s = 0, 0.0
        return facts | self._moment._asdict()

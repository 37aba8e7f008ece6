"""Without this, a trial that is paused during a save ends at its next checkpoint."""

from typing import Any

from tune_sgd.patches.tune.base import CONTROLLER, Around, workaround


@workaround(CONTROLLER, "_schedule_trial_pause")
def forget_stop(controller: Any, trial: Any, should_checkpoint: bool = True) -> Around:
    yield None
    if not should_checkpoint:
        controller._cached_trial_decisions.pop(trial.trial_id, None)

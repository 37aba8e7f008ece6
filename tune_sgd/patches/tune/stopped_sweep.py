"""Without this, a sweep that stop_all or time_budget_s ends keeps no model."""

import time
from typing import Any

import ray

from tune_sgd.patches.tune.base import CONTROLLER, Around, is_ours, workaround

#: How long trials in the middle of an iteration may take to finish it and save. Tune gives a
#: stopping trial as long.
_BUSY_WAIT_S = 10.0
_SAVE_WAIT_S = 600.0


@workaround(CONTROLLER, "_process_trial_result")
def hold_last_trial(controller: Any, trial: Any, result: dict[str, Any]) -> Around:
    yield None
    # Tune would begin another iteration, and the weights that met the goal would be gone.
    if _wants_model(trial) and controller._stopper.stop_all():
        controller._should_stop_experiment = True
        if controller._queued_trial_decisions.get(trial.trial_id) == "CONTINUE":
            del controller._queued_trial_decisions[trial.trial_id]
        trial.temporary_state.is_idle = True


@workaround(CONTROLLER, "_stop_experiment_if_needed")
def save_before_stopping(controller: Any) -> Around:
    # A stopper may count its calls, so Tune's method must not ask it a second time.
    is_over = controller._should_stop_experiment or controller._stopper.stop_all()
    if is_over:
        controller._should_stop_experiment = True
        start = time.monotonic()
        trials = [t for t in controller._running_trials if _wants_model(t) and not t.is_restoring]
        saves = [t.temporary_state.saving_to or controller._schedule_trial_save(t) for t in trials]
        for trial, save in zip(trials, saves, strict=True):
            limit_s = _SAVE_WAIT_S if hasattr(trial.temporary_state, "is_idle") else _BUSY_WAIT_S
            left_s = max(0.0, start + limit_s - time.monotonic())
            if save and ray.wait([save.future], timeout=left_s)[0] and (saved := save.resolve()):
                controller._process_trial_save(trial, saved)
    yield not (is_over or controller._fail_fast)


def _wants_model(trial: Any) -> bool:
    at_end = trial.run_metadata.checkpoint_manager.checkpoint_config.checkpoint_at_end
    return at_end is not False and "training_iteration" in trial.last_result and is_ours(trial)

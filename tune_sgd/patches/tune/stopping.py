"""Workarounds for how Tune pauses and stops trials, and for what it saves then."""

import time
from typing import Any

import ray
from ray.tune.experiment import Trial

from tune_sgd.patches.tune import needs
from tune_sgd.patches.tune.base import (
    CONTROLLER,
    TRIAL,
    Around,
    Controller,
    Returning,
    is_ours,
    workaround,
)

#: How long trials in the middle of an iteration may take to finish it and save. Tune gives a
#: stopping trial as long.
_BUSY_WAIT_S = 10.0
_SAVE_WAIT_S = 600.0


def _may_end_unsaved(controller: Controller) -> bool:
    config = needs.checkpoint_config(controller)
    return config.checkpoint_at_end is None and config.checkpoint_frequency != 1


@workaround(TRIAL, "should_checkpoint", _may_end_unsaved)
def keep_final_model(trial: Any) -> Around:
    """Without this, tune.run keeps no final checkpoint unless asked to."""
    config = trial.run_metadata.checkpoint_manager.checkpoint_config
    # The trials of an experiment may share this object, but they share their trainable too.
    if config.checkpoint_at_end is None and trial.last_result.get("done"):
        config.checkpoint_at_end = True
    yield None


@workaround(CONTROLLER, "_schedule_trial_save", needs.may_pause)
def share_running_save(controller: Controller, trial: Trial, result: Any = None) -> Around:
    """Without this, a clone loads a checkpoint that its donor has since overwritten."""
    # Tune would save the same weights again, and at a pause forget one of the two. The trial's
    # next checkpoint then gets that one's number, although PBT may have given it to a clone.
    running = trial.temporary_state.saving_to
    yield None if running is None else Returning(running)


@workaround(CONTROLLER, "_schedule_trial_pause", needs.may_pause)
def forget_stop(controller: Controller, trial: Trial, should_checkpoint: bool = True) -> Around:
    """Without this, a trial that is paused during a save ends at its next checkpoint."""
    yield None
    if not should_checkpoint:
        controller._cached_trial_decisions.pop(trial.trial_id, None)


@workaround(CONTROLLER, "_process_trial_result", needs.has_stopper)
def hold_last_trial(controller: Controller, trial: Any, result: dict[str, Any]) -> Around:
    """Without this, the weights that met a stopper's goal are lost to one more iteration."""
    yield None
    if _wants_model(trial) and controller._stopper.stop_all():
        controller._should_stop_experiment = True
        if controller._queued_trial_decisions.get(trial.trial_id) == "CONTINUE":
            del controller._queued_trial_decisions[trial.trial_id]
        trial.temporary_state.is_idle = True


@workaround(CONTROLLER, "_stop_experiment_if_needed", needs.has_stopper)
def save_before_stopping(controller: Controller) -> Around:
    """Without this, a sweep that stop_all or time_budget_s ends keeps no model."""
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


def _has_users_stopper(controller: Controller) -> bool:
    return needs.has_stopper(controller) and needs.is_plain_tune(controller)


def _is_our_result(stopper: Any, trial_id: str, result: dict[str, Any]) -> bool:
    # A stopper is not shown the trial, so a key of ours tells whose result it is.
    return "time_setup_s" in result


@workaround(
    "ray.tune.stopper.ExperimentPlateauStopper", "__call__", _has_users_stopper, _is_our_result
)
def skip_diverged(stopper: Any, trial_id: str, result: dict[str, Any]) -> Around:
    """Without this, a diverged trial's repeated score looks like a plateau, and ends the sweep."""
    yield bool(result.get("diverged"))

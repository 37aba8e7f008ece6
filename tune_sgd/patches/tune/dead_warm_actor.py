"""Without this, a trial that takes over an actor which has died is never retried."""

from typing import Any

from tune_sgd.patches.tune.base import CONTROLLER, Around, workaround


@workaround(CONTROLLER, "_trial_task_failure")
def count_death_once(controller: Any, trial: Any, exception: Exception) -> Around:
    # Tune handles the death of the actor, and then that of its `reset` call as a second failure.
    is_second = trial in controller._resetting_trials and trial not in controller._trial_to_actor
    if is_second:
        controller._resetting_trials.remove(trial)
    yield is_second

"""Without this, PBT forgets a retried trial's progress, and judges it beside older trials."""

from typing import Any

from ray.tune.schedulers import PopulationBasedTraining

from tune_sgd.patches.tune.base import CONTROLLER, Around, workaround


@workaround(CONTROLLER, "_requeue_trial")
def keep_pbt_state(controller: Any, trial: Any) -> Around:
    pbt: Any = controller.scheduler_alg
    state = pbt._trial_state[trial] if isinstance(pbt, PopulationBasedTraining) else None
    yield None
    if state is not None:
        # If it failed in the save at a barrier, it has yet to get there again.
        state.last_train_time = state.last_perturbation_time
        pbt._trial_state[trial] = state

"""Without this, synchronous PBT waits for ever for a trial that has failed or ended."""

from typing import Any

from tune_sgd.patches.tune.base import PBT, Around, workaround


@workaround(PBT, "choose_trial_to_run")
def release_barrier(pbt: Any, controller: Any) -> Around:
    if pbt._synch:
        trials = controller.get_trials()
        for trial in trials:
            if trial.is_finished():
                state = pbt._trial_state[trial]
                state.last_train_time = max(state.last_train_time, pbt._next_perturbation_sync)
        waiting = [trial for trial in trials if not trial.is_finished()]
        if _all_wait(pbt, waiting):
            # Tune looks at the barrier only when a result comes, so one is handed in again.
            pbt.on_trial_result(controller, waiting[0], pbt._trial_state[waiting[0]].last_result)
        if _all_wait(pbt, waiting):
            # As after a restore, Tune has put the next barrier where the trials already are.
            pbt._next_perturbation_sync += pbt._perturbation_interval
    yield None


def _all_wait(pbt: Any, trials: list[Any]) -> bool:
    return bool(trials) and all(
        trial.status == "PAUSED"
        and pbt._trial_state[trial].last_train_time >= pbt._next_perturbation_sync
        for trial in trials
    )

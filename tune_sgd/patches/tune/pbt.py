"""Workarounds for PBT. They wrap Tune's own class, so they serve its users and our subclass."""

import contextlib
import posixpath
import re
import warnings
from typing import Any

import ray
from ray.tune import Checkpoint
from ray.tune.experiment import Trial
from ray.tune.schedulers import PopulationBasedTraining, ResourceChangingScheduler

from tune_sgd.patches.tune.base import CONTROLLER, PBT, Around, Controller, workaround
from tune_sgd.patches.tune.needs import checkpoint_config, may_clone
from tune_sgd.storage.own_files import CHECKPOINT_NAME

_TUNES_ADVICE = "Consider boosting PBT performance"


class WithoutReuseAdvice(PopulationBasedTraining):
    """Hides Tune's advice to set `reuse_actors`, from the run of this scheduler alone."""

    @property
    def supports_buffered_results(self) -> bool:
        """Tune reads this just before it gives the advice."""
        warnings.filterwarnings("ignore", _TUNES_ADVICE)
        return bool(super().supports_buffered_results)

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        """Tune calls this just after the advice."""
        with contextlib.suppress(ValueError):
            ours = ("ignore", re.compile(_TUNES_ADVICE, re.IGNORECASE), Warning, None, 0)
            warnings.filters.remove(ours)  # type: ignore[attr-defined]
        return super().set_search_properties(metric, mode, **spec)


def trial_states(scheduler: Any) -> dict[Trial, Any]:
    """PBT's record of each trial. Empty for another scheduler."""
    if isinstance(scheduler, ResourceChangingScheduler):
        return trial_states(scheduler._base_scheduler)
    return scheduler._trial_state if isinstance(scheduler, PopulationBasedTraining) else {}


def offered_checkpoint(state: Any) -> Checkpoint | None:
    """The checkpoint that PBT would give a clone of the trial with this record."""
    offered = state.last_checkpoint
    if offered is None or isinstance(offered, Checkpoint):
        return offered
    saved = offered.resolve() if ray.wait([offered.future], timeout=0)[0] else None
    return saved.checkpoint if saved else None


@workaround(PBT, "_exploit", may_clone)
def let_donor_run(pbt: PopulationBasedTraining, _: Any, trial: Trial, donor: Trial) -> Around:
    """Without this, a clone takes its donor's turn for ever if one trial fits at a time."""
    # The trial that is furthest behind runs next, and a clone is level with its donor. If it wins
    # the tie and then scores worse, it is cloned from the same checkpoint again.
    yield None
    if not pbt._synch:
        pbt._trial_state[trial].last_train_time += 1e-6  # type: ignore[assignment]


@workaround(PBT, "_log_config_on_step", may_clone)
def log_exploit(pbt: Any, _: Any, donor_state: Any, trial: Trial, donor: Trial, __: Any) -> Around:
    """Without this, a replay mutates at the wrong iteration."""
    # Tune logs the donor's last processed result, which need not be the one that is cloned.
    processed = donor.run_metadata.last_result
    donor.run_metadata.last_result = donor_state.last_result
    yield None
    donor.run_metadata.last_result = processed


@workaround(PBT, "choose_trial_to_run", may_clone)
def release_barrier(pbt: Any, controller: Controller) -> Around:
    """Without this, synchronous PBT waits for ever for a trial that has failed or ended."""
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


def _all_wait(pbt: PopulationBasedTraining, trials: list[Trial]) -> bool:
    return bool(trials) and all(
        trial.status == Trial.PAUSED
        and pbt._trial_state[trial].last_train_time >= pbt._next_perturbation_sync
        for trial in trials
    )


@workaround(CONTROLLER, "_requeue_trial", may_clone)
def keep_pbt_state(controller: Controller, trial: Trial) -> Around:
    """Without this, PBT forgets a retried trial's progress, and judges it beside older trials."""
    states = trial_states(controller.scheduler_alg)
    state = states.get(trial)
    yield None
    if state is not None:
        # If the trial failed in the save at a barrier, it has yet to get there again.
        state.last_train_time = state.last_perturbation_time
        states[trial] = state


@workaround(CONTROLLER, "_requeue_trial", may_clone)
def skip_cloned_numbers(controller: Controller, trial: Any) -> Around:
    """Without this, a retried donor overwrites the checkpoint that its clone is to load."""
    # PBT reads a save's result by itself, so Tune never hears of it if the actor dies just then.
    storage = trial.storage
    in_use = [each.checkpoint for each in controller.get_trials()]
    for folder, name in (posixpath.split(each.path) for each in in_use if each):
        if folder == storage.trial_fs_path and CHECKPOINT_NAME.fullmatch(name):
            number = int(name.rpartition("_")[2])
            storage.current_checkpoint_index = max(storage.current_checkpoint_index, number)
    yield None


def _deletes_donors_checkpoints(controller: Controller) -> bool:
    return may_clone(controller) and bool(checkpoint_config(controller).num_to_keep)


@workaround(CONTROLLER, "_process_trial_save", _deletes_donors_checkpoints)
def keep_donor_checkpoint(controller: Controller, trial: Any, checkpoint_value: Any) -> Around:
    """Without this, num_to_keep deletes the checkpoint that PBT is about to clone."""
    manager = trial.run_metadata.checkpoint_manager
    state = trial_states(controller.scheduler_alg).get(trial)
    if state is None or not manager.checkpoint_config.num_to_keep:
        return
    others = [t for t in controller.get_trials() if t is not trial and not t.is_finished()]
    needed = [offered_checkpoint(state), *(each.checkpoint for each in others)]
    paths = {checkpoint.path for checkpoint in needed if checkpoint}
    # Out of Tune's sight while it deletes. It gets them back, to delete at a later save.
    known = manager._checkpoint_results
    spared = [each for each in known if each.checkpoint.path in paths]
    manager._checkpoint_results = [each for each in known if each not in spared]
    yield None
    manager._checkpoint_results[:0] = spared
    if spared and manager.checkpoint_config.checkpoint_score_attribute:
        manager._checkpoint_results.sort(key=manager._get_checkpoint_score)

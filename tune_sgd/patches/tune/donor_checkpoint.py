"""Without this, num_to_keep deletes the checkpoint that PBT is about to clone."""

from typing import Any

import ray

from tune_sgd.patches.tune.base import CONTROLLER, Around, workaround


@workaround(CONTROLLER, "_process_trial_save")
def keep_donor_checkpoint(controller: Any, trial: Any, checkpoint_value: Any) -> Around:
    manager, spared = trial.run_metadata.checkpoint_manager, []
    states = getattr(controller.scheduler_alg, "_trial_state", None)
    if manager.checkpoint_config.num_to_keep and states:
        others = [
            each for each in controller.get_trials() if each is not trial and not each.is_finished()
        ]
        needed = [offered_checkpoint(states.get(trial)), *(each.checkpoint for each in others)]
        paths = {checkpoint.path for checkpoint in needed if checkpoint}
        # Out of Tune's sight while it deletes. It gets them back, to delete at a later save.
        spared = [each for each in manager._checkpoint_results if each.checkpoint.path in paths]
        manager._checkpoint_results = [
            each for each in manager._checkpoint_results if each not in spared
        ]
    yield None
    if spared:
        manager._checkpoint_results[:0] = spared
        if manager.checkpoint_config.checkpoint_score_attribute:
            manager._checkpoint_results.sort(key=manager._get_checkpoint_score)


def offered_checkpoint(state: Any) -> Any:
    """The checkpoint that PBT would give a clone of this trial."""
    offered: Any = getattr(state, "last_checkpoint", None)
    if hasattr(offered, "future"):
        result = offered.resolve() if ray.wait([offered.future], timeout=0)[0] else None
        return result and result.checkpoint
    return offered

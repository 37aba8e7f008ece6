"""Without this, a clone may load a checkpoint that its donor has since overwritten."""

import posixpath
from typing import Any

from tune_sgd.patches.tune.base import CONTROLLER, Around, Returning, workaround
from tune_sgd.storage.own_files import CHECKPOINT_NAME


@workaround(CONTROLLER, "_schedule_trial_save")
def share_running_save(controller: Any, trial: Any, result: Any = None) -> Around:
    # Tune would save the same weights again, and at a pause forget one of the two. The trial's
    # next checkpoint then gets that one's number, although PBT may have given it to a clone.
    running = trial.temporary_state.saving_to
    yield None if running is None else Returning(running)


@workaround(CONTROLLER, "_requeue_trial")
def skip_cloned_numbers(controller: Any, trial: Any) -> Around:
    # PBT reads a save's result by itself, so Tune never hears of it if the actor dies just then.
    storage = trial.storage
    in_use = [each.checkpoint for each in controller.get_trials()]
    for folder, name in (posixpath.split(each.path) for each in in_use if each):
        if folder == storage.trial_fs_path and CHECKPOINT_NAME.fullmatch(name):
            number = int(name.rpartition("_")[2])
            storage.current_checkpoint_index = max(storage.current_checkpoint_index, number)
    yield None

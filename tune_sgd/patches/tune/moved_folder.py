"""Without this, a sweep that was moved or renamed reads and writes in its old folder."""

import copy
import posixpath
from typing import Any

import pyarrow.fs
from ray.tune import Checkpoint

from tune_sgd.patches.tune.base import CONTROLLER, Around, workaround


@workaround(CONTROLLER, "add_trial")
def store_new_trial_here(controller: Any, trial: Any) -> Around:
    # The restored searcher makes its remaining trials for the folder that it began in.
    here = controller._storage
    if trial.storage.experiment_fs_path != here.experiment_fs_path and controller.resumed:
        storage = copy.copy(trial.storage)
        for name in ("storage_filesystem", "storage_fs_path", "experiment_dir_name", "_timestamp"):
            setattr(storage, name, getattr(here, name))
        trial.set_storage(storage)
    yield None


@workaround(CONTROLLER, "_schedule_trial_restore")
def find_checkpoint_here(controller: Any, trial: Any) -> Around:
    # Tune corrects the paths inside a trial's own folder, but a clone's is in its donor's.
    latest, here = trial.latest_checkpoint_result, controller._storage
    if latest and controller.resumed:
        path = posixpath.join(here.experiment_fs_path, *latest.checkpoint.path.split("/")[-2:])
        if here.storage_filesystem.get_file_info(path).type == pyarrow.fs.FileType.Directory:
            latest.checkpoint = Checkpoint(path, here.storage_filesystem)
    yield None

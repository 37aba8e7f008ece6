"""Workarounds for `Tuner.restore` and `tune.run(resume=...)`, which `sweep` does not use."""

import copy
import posixpath
import re
from typing import Any

import pyarrow.fs
from ray.tune import Checkpoint
from ray.tune.experiment import Trial

from tune_sgd.errors import warn
from tune_sgd.patches.tune.base import CONTROLLER, PBT, TRIAL, Around, is_our_class, workaround
from tune_sgd.patches.tune.needs import is_plain_tune, may_clone, may_pause

_TUNER = "ray.tune.impl.tuner_internal.TunerInternal"
_BOUND_NAME = re.compile(r"(\w+)_[0-9a-f]{6}")


def _is_our_trainable(tuner: Any, trainable: Any, old_trainable_name: str | None) -> bool:
    return is_our_class(trainable)


@workaround(_TUNER, "_set_trainable_on_restore", applies=_is_our_trainable)
def take_old_name(tuner: Any, trainable: Any, old_trainable_name: str | None) -> Around:
    """Without this, Tuner.restore refuses a trainable whose data path has changed."""
    # A bound trainable's name is a digest of its settings, and the saved trials go by the old one.
    old = _BOUND_NAME.fullmatch(old_trainable_name or "")
    new = _BOUND_NAME.fullmatch(trainable.__name__)
    if old and new and old[1] == new[1] and old[0] != new[0]:
        warn(
            "This trainable's settings or creators differ from those that the sweep began with. "
            "The remaining trials go on with the new ones, which is right if only a path changed."
        )
        renamed = type(old[0], (trainable,), {"__module__": trainable.__module__})
        tuner._set_trainable_on_restore(renamed, old[0])
        yield True


@workaround(CONTROLLER, "add_trial", is_plain_tune)
def store_new_trial_here(controller: Any, trial: Any) -> Around:
    """Without this, a sweep that was moved or renamed writes to its old folder."""
    # The restored searcher makes its remaining trials for the folder that it began in.
    here = controller._storage
    if trial.storage.experiment_fs_path != here.experiment_fs_path and controller.resumed:
        storage = copy.copy(trial.storage)
        for name in ("storage_filesystem", "storage_fs_path", "experiment_dir_name", "_timestamp"):
            setattr(storage, name, getattr(here, name))
        trial.set_storage(storage)
    yield None


@workaround(CONTROLLER, "_schedule_trial_restore", is_plain_tune)
def find_checkpoint_here(controller: Any, trial: Trial) -> Around:
    """Without this, a sweep that was moved or renamed looks for checkpoints in its old folder."""
    # Tune corrects the paths inside a trial's own folder, but a clone's is in its donor's.
    latest = trial.latest_checkpoint_result
    if latest and latest.checkpoint and controller.resumed:
        here = controller._storage
        path = posixpath.join(here.experiment_fs_path, *latest.checkpoint.path.split("/")[-2:])
        if here.storage_filesystem.get_file_info(path).type == pyarrow.fs.FileType.Directory:
            latest.checkpoint = Checkpoint(path, here.storage_filesystem)
    yield None


@workaround(TRIAL, "set_config", lambda run: may_pause(run) and is_plain_tune(run))
def keep_mutations(trial: Any, config: dict[str, Any]) -> Around:
    """Without this, Tuner.restore undoes mutations if the config holds functions."""
    # A restore rebuilds each config from the trial's first, in which functions are placeholders.
    if config is not trial.config:
        first = trial._Trial__unresolved_config
        trial._Trial__unresolved_config = {
            key: first[key] if key in first and trial.config.get(key) is value else value
            for key, value in config.items()
        }
    yield None


@workaround(PBT, "on_trial_add", lambda run: may_clone(run) and is_plain_tune(run))
def keep_first_samples(pbt: Any, controller: Any, trial: Any) -> Around:
    """Without this, Tuner.restore draws new values for what only PBT samples."""
    before = set(trial.config)
    yield None
    sampled = {key: value for key, value in trial.config.items() if key not in before}
    trial._Trial__unresolved_config = trial._Trial__unresolved_config | sampled

"""A trial's checkpoints in the experiment's storage, into which Tune's copy is not atomic."""

import json
import posixpath
from typing import Any

import pyarrow.fs
from ray.tune import Checkpoint

from tune_sgd.errors import warn
from tune_sgd.patches.tune.storage import checkpoint_in, with_checkpoint
from tune_sgd.storage import history
from tune_sgd.utils.files import is_whole_checkpoint


def whole_or_earlier(stored: Any, trial_folder: str) -> Any:
    """Returns Tune's record of a checkpoint, or if that is cut short, of the last whole one."""
    checkpoint = checkpoint_in(stored)
    if checkpoint is None:
        return stored
    filesystem: pyarrow.fs.FileSystem = checkpoint.filesystem
    folder, name = posixpath.split(checkpoint.path)
    if folder != trial_folder or is_whole_checkpoint(filesystem, checkpoint.path):
        return stored
    entries = filesystem.get_file_info(pyarrow.fs.FileSelector(folder, allow_not_found=True))
    for earlier in sorted((entry.base_name for entry in entries), reverse=True):
        path = posixpath.join(folder, earlier)
        is_candidate = earlier.startswith("checkpoint_") and earlier < name
        if is_candidate and (iteration := _iteration_of(filesystem, path)) is not None:
            warn(
                f"{checkpoint.path} is cut short or gone, so the trial goes on from {earlier}, "
                f"which is of iteration {iteration}."
            )
            return with_checkpoint(stored, Checkpoint(path, filesystem), iteration)
    return stored


def _iteration_of(filesystem: pyarrow.fs.FileSystem, folder: str) -> int | None:
    """The iteration at which a checkpoint was saved. None unless the checkpoint is whole."""
    try:
        with filesystem.open_input_stream(posixpath.join(folder, history.ORIGIN_FILE)) as stream:
            origin = json.loads(stream.read()) or {"iteration": 0}
    except (OSError, ValueError):
        return None
    return origin["iteration"] if is_whole_checkpoint(filesystem, folder) else None

"""A trial's checkpoints in the experiment's storage, into which Tune's copy is not atomic."""

import copy
import json
import posixpath
from typing import Any

import pyarrow.fs

from tune_sgd.errors import warn
from tune_sgd.storage import history
from tune_sgd.utils.files import is_whole_checkpoint


def whole_or_earlier(stored: Any, trial_folder: str) -> Any:
    """Tune's record of a checkpoint. For a cut one of this trial's, that of the one before it."""
    checkpoint = getattr(stored, "checkpoint", None)
    if checkpoint is None:
        return stored
    filesystem, (folder, name) = checkpoint.filesystem, posixpath.split(checkpoint.path)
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
            stored = copy.copy(stored)
            stored.checkpoint = type(checkpoint)(path, filesystem)
            stored.metrics = stored.metrics | {"training_iteration": iteration}
            break
    return stored


def _iteration_of(filesystem: Any, folder: str) -> int | None:
    """None unless the checkpoint is whole."""
    try:
        with filesystem.open_input_stream(posixpath.join(folder, history.ORIGIN_FILE)) as stream:
            origin = json.loads(stream.read()) or {"iteration": 0}
    except (OSError, ValueError):
        return None
    return origin["iteration"] if is_whole_checkpoint(filesystem, folder) else None

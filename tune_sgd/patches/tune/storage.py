"""What Tune has no public name for: where a trial is stored, and its records of checkpoints."""

import contextlib
import copy
import logging
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow.fs
from ray.tune import Checkpoint, ResultGrid, Trainable
from ray.tune.experiment import Trial

from tune_sgd.patches.changes import refusing_if_changed, replace, warning_if_changed
from tune_sgd.storage.own_files import names_in, remove_files


class TrialGoal(NamedTuple):
    """What a trial is told of its sweep."""

    #: The keys that Tune looks for in every result. Each has its mode, if that is known.
    metrics: Mapping[str, str | None] = {}
    #: The iteration at which Tune will stop the trial at the latest.
    last_iteration: float = math.inf
    #: Among the cluster's shared values, what else the driver has to tell of this run.
    run_key: str | None = None


class TrialStorage(NamedTuple):
    """A trial's folder, wherever the experiment is stored."""

    filesystem: pyarrow.fs.FileSystem
    path: str
    #: The folders of the trial's latest checkpoint and of the next.
    last_checkpoint: str
    next_checkpoint: str
    #: As `goals.py` noted it under plain Tune.
    goal: TrialGoal


def storage_of(trial: Trainable | Trial) -> TrialStorage | None:
    """None for a trainable that runs outside Tune."""
    with warning_if_changed("trials keep no history of their own"):
        storage = trial.storage if isinstance(trial, Trial) else trial._storage
        if storage is not None:
            index = storage.current_checkpoint_index
            return TrialStorage(
                storage.storage_filesystem,
                storage.trial_fs_path,
                last_checkpoint=storage._make_checkpoint_dir_name(index),
                next_checkpoint=storage._make_checkpoint_dir_name(index + 1),
                goal=TrialGoal(*getattr(storage, "tune_sgd_goal", ())),
            )
    return None


def checkpoint_in(record: Any) -> Checkpoint | None:
    """The checkpoint in what `Trainable.save` returns and `restore` takes. None for a bare one."""
    with warning_if_changed("a checkpoint that is cut short goes unnoticed"):
        return None if isinstance(record, str | Checkpoint) else record.checkpoint
    return None


def with_checkpoint(record: Any, checkpoint: Checkpoint, iteration: int) -> Any:
    """A copy of Tune's record of a checkpoint, for another checkpoint of the same trial."""
    with refusing_if_changed("the trial cannot go on from an earlier checkpoint"):
        changed = copy.copy(record)
        metrics = record.metrics | {"training_iteration": iteration}
        replace(changed, checkpoint=checkpoint, metrics=metrics)
    return changed


@contextlib.contextmanager
def undoing_failed_save(trainable: Trainable, source: Path) -> Iterator[None]:
    """Removes the cut copy of `source` that a failed save leaves, and frees its number."""
    before = storage_of(trainable)
    try:
        yield
    except OSError:
        if before is not None and storage_of(trainable) != before:
            trainable._storage.current_checkpoint_index -= 1  # type: ignore[union-attr]
            cut = f"{before.path}/{before.next_checkpoint}"
            with contextlib.suppress(OSError):
                if before.filesystem.type_name == "local":
                    # The user may have a folder of that name.
                    remove_files(Path(cut), names_in(source))
                else:
                    before.filesystem.delete_dir(cut)
        raise


def mode_of(result_grid: ResultGrid) -> str | None:
    with warning_if_changed("a ResultGrid's mode is guessed from its metric's name"):
        return result_grid._experiment_analysis.default_mode
    return None


def quiet_checkpoint_logs() -> None:
    """Keeps a coordinator from printing a line at each save and restore."""
    for name in ("ray.train._internal.storage", "ray.tune.trainable.trainable"):
        logging.getLogger(name).setLevel(logging.WARNING)

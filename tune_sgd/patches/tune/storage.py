"""Reading what Tune has no public name for: where a trial is stored, and a sweep's mode."""

import contextlib
import logging
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ray.tune import Trainable

from tune_sgd.errors import RAY_CHANGED, warn_changed
from tune_sgd.storage.own_files import names_in, remove_files


class Goal(NamedTuple):
    """What a trial is told of its sweep."""

    #: The keys that Tune looks for in every result. Each has its mode, if that is known.
    metrics: Mapping[str, str | None] = {}
    #: The iteration at which Tune will stop the trial at the latest.
    last_iteration: float = math.inf


class Storage(NamedTuple):
    """A trial's folder, wherever the experiment is stored."""

    filesystem: Any
    path: str
    #: The folders of the trial's latest checkpoint and of the next.
    last_checkpoint: str
    next_checkpoint: str
    #: As `goals.py` noted it under plain Tune.
    goal: Goal


def storage_of(trainable: Trainable) -> Storage | None:
    """None for a trainable that runs outside Tune."""
    try:
        if (storage := trainable._storage) is None:
            return None
        index, name = storage.current_checkpoint_index, storage._make_checkpoint_dir_name
        names = name(index), name(index + 1)
        goal = Goal(*getattr(storage, "tune_sgd_goal", ()))
        return Storage(storage.storage_filesystem, storage.trial_fs_path, *names, goal)
    except RAY_CHANGED as error:
        warn_changed("trials keep no history of their own", error)
        return None


@contextlib.contextmanager
def undoing_failed_save(trainable: Trainable, source: Path) -> Iterator[None]:
    """Tune would leave the cut copy in storage, and give the next attempt another number.

    `source` is the folder that Tune copies.
    """
    before = storage_of(trainable)
    try:
        yield
    except OSError:
        if before is not None and storage_of(trainable) != before:
            trainable._storage.current_checkpoint_index -= 1  # type: ignore[union-attr]
            copy = f"{before.path}/{before.next_checkpoint}"
            with contextlib.suppress(OSError):
                if before.filesystem.type_name == "local":
                    # The user may have a folder of that name.
                    remove_files(Path(copy), names_in(source))
                else:
                    before.filesystem.delete_dir(copy)
        raise


def mode_of(result_grid: Any) -> str | None:
    try:
        return result_grid._experiment_analysis.default_mode  # type: ignore[no-any-return]
    except RAY_CHANGED as error:
        warn_changed("a ResultGrid's mode is guessed from its metric's name", error)
        return None


def quiet_checkpoint_logs() -> None:
    """Keeps a coordinator from printing a line at each save and restore."""
    for name in ("ray.train._internal.storage", "ray.tune.trainable.trainable"):
        logging.getLogger(name).setLevel(logging.WARNING)

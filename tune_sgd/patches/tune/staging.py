"""Workarounds for the local folder in which Tune stages a run's files before it stores them."""

import re
import time
import uuid
from pathlib import Path
from typing import Any

from ray.tune.utils import date_str

from tune_sgd.patches.tune.base import Around, is_our_class, workaround
from tune_sgd.storage.own_files import TuneFiles

#: In the path of the folder in which Tune stages one of this package's sweeps.
_MARK = "_tune_sgd_"


def _is_our_experiment(experiment: Any, name: Any = None, run: Any = None, **_: Any) -> bool:
    return is_our_class(run)


def _is_our_upload(local_path: str, fs: Any, fs_path: str, exclude: Any = None) -> bool:
    is_staging = re.search(rf"\d{_MARK}[0-9a-f]{{8}}/", local_path) is not None
    return is_staging and fs.type_name == "local" and not exclude


@workaround("ray.tune.Experiment", "__init__", applies=_is_our_experiment)
def stage_apart(experiment: Any, *args: Any, **kwargs: Any) -> Around:
    """Without this, sweeps of one name upload each other's trials."""
    yield None
    if not hasattr(experiment, "storage"):  # The constructor has raised.
        return
    storage = experiment.storage
    # Tune's folder goes by the sweep's name and the second in which it began.
    storage._timestamp += f"{_MARK}{uuid.uuid4().hex[:8]}"
    # So does its snapshot, and readers need an earlier run's to tell that run's trials apart.
    snapshot = f"{storage.experiment_fs_path}/experiment_state-{date_str()}.json"
    if storage.storage_filesystem.get_file_info(snapshot).is_file:
        time.sleep(1 - time.time() % 1)


@workaround("ray.train._internal.storage", "_upload_to_fs_path", applies=_is_our_upload)
def spare_users_files(local_path: str, fs: Any, fs_path: str, exclude: Any = None) -> Around:
    """Without this, Tune's logs overwrite the user's files of the same names."""
    TuneFiles(Path(fs_path)).copy_from(Path(local_path))
    yield True

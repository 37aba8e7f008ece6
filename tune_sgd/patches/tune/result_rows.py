"""Without this, result.json loses rows when a trial starts again."""

from pathlib import Path
from typing import Any

from tune_sgd.patches.tune.base import Around, workaround


@workaround("ray.tune.logger.JsonLoggerCallback", "_restore_from_remote")
def keep_rows(logger: Any, file_name: str, trial: Any) -> Around:
    # Tune would copy the stored file, which lags by up to a sync period, over the local one.
    yield Path(trial.local_path, file_name).exists()

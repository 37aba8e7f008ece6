"""Workarounds for Tune's own loggers, and the private names that ours need."""

import functools
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.logger import CSVLoggerCallback, JsonLoggerCallback, TBXLoggerCallback
from ray.tune.utils import flatten_dict

from tune_sgd.patches.changes import warning_if_changed
from tune_sgd.patches.tune.base import Around, Controller, preparation, workaround
from tune_sgd.utils.spreadsheets import inert_row


def json_of(result: dict[str, Any]) -> str:
    """A result as Tune writes it to result.json."""
    with warning_if_changed("result.json holds NumPy's values as text"):
        from ray.air._internal.json import SafeFallbackEncoder

        return json.dumps(result, cls=SafeFallbackEncoder)
    return json.dumps(result, default=str)


def csv_row_of(result: dict[str, Any]) -> dict[str, Any]:
    """A result's row of progress.csv, with no text that a spreadsheet would run as a formula."""
    return inert_row(flatten_dict({key: value for key, value in result.items() if key != "config"}))


def _uses_tunes(kind: type) -> Callable[[Controller], bool]:
    """Tells whether a run has a logger of this kind other than ours, which lacks these faults."""
    return lambda controller: any(
        isinstance(each, kind) and not type(each).__module__.startswith("tune_sgd.")
        for each in controller._callbacks._callbacks
    )


@workaround(
    "ray.tune.logger.JsonLoggerCallback", "_restore_from_remote", _uses_tunes(JsonLoggerCallback)
)
def keep_rows(logger: JsonLoggerCallback, file_name: str, trial: Any) -> Around:
    """Without this, result.json loses rows when a trial starts again."""
    # Tune would copy the stored file, which lags by up to a sync period, over the local one.
    yield Path(trial.local_path, file_name).exists()


@workaround("ray.tune.logger.CSVLoggerCallback", "log_trial_result", _uses_tunes(CSVLoggerCallback))
def quote_formulas(logger: Any, iteration: int, trial: Trial, result: dict[str, Any]) -> Around:
    """Without this, a spreadsheet runs reported text in progress.csv as a formula."""
    tunes_method = CSVLoggerCallback.log_trial_result.__wrapped__  # type: ignore[attr-defined]
    tunes_method(logger, iteration, trial, csv_row_of(result))
    yield True


@preparation
def mend_tensorboard(controller: Controller) -> None:
    """Without this, TensorBoard loses rows, and shows the hyperparameters of one trial only."""
    for each in controller._callbacks._callbacks:
        if isinstance(each, TBXLoggerCallback):
            make = each._summary_writer_cls
            if getattr(make, "func", None) is not _event_writer:  # The user may reuse a logger.
                each._summary_writer_cls = functools.partial(_event_writer, make)


def _event_writer(make: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # Tune names a file after the second, so a trial that starts twice in one would overwrite it.
    # TensorBoard reads the files in the order of their names.
    writer = make(*args, filename_suffix=f".{time.time_ns()}", **kwargs)
    add_summary = writer.file_writer.add_summary

    def add_unless_columns(summary: Any, *args: Any, **kwargs: Any) -> None:
        # TensorBoard takes the HParams tab's columns from the first list of them that it finds.
        # With no such list, it collects them from all trials.
        if not any(value.tag == "_hparams_/experiment" for value in summary.value):
            add_summary(summary, *args, **kwargs)

    writer.file_writer.add_summary = add_unless_columns
    return writer

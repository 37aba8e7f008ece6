"""Without this, a spreadsheet runs reported text in Tune's own progress.csv as a formula."""

from typing import Any

from ray.tune.logger import CSVLoggerCallback
from ray.tune.utils import flatten_dict

from tune_sgd.patches.tune.base import Around, workaround
from tune_sgd.utils.spreadsheets import inert_row


@workaround("ray.tune.logger.CSVLoggerCallback", "log_trial_result")
def quote_formulas(logger: Any, iteration: int, trial: Any, result: dict[str, Any]) -> Around:
    row = flatten_dict({key: value for key, value in result.items() if key != "config"})
    CSVLoggerCallback.log_trial_result.__wrapped__(logger, iteration, trial, inert_row(row))  # type: ignore[attr-defined]
    yield True

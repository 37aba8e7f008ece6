"""Loggers that take the place of Tune's defaults, without their faults."""

import csv
from pathlib import Path
from typing import Any

from ray.tune import Callback
from ray.tune.experiment import Trial
from ray.tune.logger import CSVLoggerCallback, JsonLoggerCallback, TBXLoggerCallback

from tune_sgd.patches.tune.loggers import csv_row_of, json_of
from tune_sgd.patches.tune.storage import storage_of
from tune_sgd.storage import history
from tune_sgd.utils.files import replacing
from tune_sgd.utils.metrics import is_number, is_stand_in


def loggers() -> list[Callback]:
    """Pass these as `callbacks`, and Tune leaves out its own JSON, CSV and TensorBoard loggers.

    progress.csv keeps keys that come late, and stays aligned after a restore. TensorBoard loses no
    rows, shows every hyperparameter as it mutates, and leaves out the scores of diverged trials.
    """
    return [JsonLogger(), CsvLogger(), TensorBoardLogger()]


class JsonLogger(JsonLoggerCallback):
    """Appends to result.json, and never replaces it by an older copy."""

    def log_trial_start(self, trial: Trial) -> None:
        _local_file(trial, "result.json")
        self.update_config(trial, trial.config)

    def log_trial_result(self, iteration: int, trial: Trial, result: dict[str, Any]) -> None:
        with _local_file(trial, "result.json").open("a") as file:
            file.write(json_of(result) + "\n")


class CsvLogger(CSVLoggerCallback):
    """Appends to progress.csv, and adds a column for each key that comes late."""

    def log_trial_result(self, iteration: int, trial: Trial, result: dict[str, Any]) -> None:
        row = csv_row_of(result)
        path = _local_file(trial, "progress.csv")
        with path.open(newline="", encoding="utf-8") as file:
            columns = next(csv.reader(file), [])
        if late := [key for key in row if key not in columns]:
            columns += late
            _widen(path, columns)
        with path.open("a", newline="", encoding="utf-8") as file:
            csv.DictWriter(file, columns).writerow(row)


class TensorBoardLogger(TBXLoggerCallback):
    """Writes one event file for a trial, with its hyperparameters as curves too."""

    def __init__(self) -> None:
        super().__init__()
        self._writing: set[str] = set()

    def log_trial_start(self, trial: Trial) -> None:
        # One file serves all of a trial's starts. Tune's second would overwrite the first.
        if trial.trial_id not in self._writing:
            self._writing.add(trial.trial_id)
            super().log_trial_start(trial)

    def log_trial_result(self, iteration: int, trial: Trial, result: dict[str, Any]) -> None:
        if result.get("diverged"):
            result = {key: value for key, value in result.items() if not is_stand_in(key, value)}
        values = _plain_hyperparameters(result.get("config", {}))
        curves = {f"config/{name}": value for name, value in values.items() if is_number(value)}
        super().log_trial_result(iteration, trial, result | curves)

    def log_trial_end(self, trial: Trial, failed: bool = False) -> None:
        self._writing.discard(trial.trial_id)
        sampled = trial.evaluated_params
        values = _plain_hyperparameters(trial.config)
        # Tune writes these as the trial's HParams: as first sampled, and only the simple ones.
        trial.evaluated_params = {
            name: value if isinstance(value, int | float) else str(value)
            for name, value in values.items()
        }
        try:
            super().log_trial_end(trial, failed)
        finally:
            trial.evaluated_params = sampled


def _plain_hyperparameters(config: dict[str, Any]) -> dict[str, Any]:
    return history.hyperparameters(history.decode(history.encode(config)))


def _local_file(trial: Any, name: str) -> Path:
    """A log file in the trial's staging folder. A restored trial takes it from storage, once."""
    path = Path(trial.local_path, name)
    if not path.exists():
        trial.init_local_path()
        storage = storage_of(trial)
        stored = f"{trial.path}/{name}"
        content = b""
        if storage and storage.filesystem.get_file_info(stored).is_file:
            with storage.filesystem.open_input_stream(stored) as stream:
                content = stream.read()
        # An earlier sweep may have used a folder of this name.
        if b"trial_id" in content and trial.trial_id.encode() not in content:
            content = b""
        path.write_bytes(content[: content.rfind(b"\n") + 1])
    return path


def _widen(path: Path, columns: list[str]) -> None:
    with (
        replacing(path) as partial,
        path.open(newline="", encoding="utf-8") as old,
        partial.open("w", newline="", encoding="utf-8") as new,
    ):
        writer = csv.DictWriter(new, columns, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(csv.DictReader(old))

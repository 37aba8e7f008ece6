"""Reading the trials' histories into frames."""

import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tune_sgd.analysis.folder import Folder, TrialFolder
from tune_sgd.analysis.lines import lines_of
from tune_sgd.storage import history
from tune_sgd.utils.metrics import is_score

#: A dict takes many times the memory of a frame's row, so they are converted as they come.
_ROWS_A_CHUNK = 20_000
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
#: An attempt, and an iteration of it.
Origin = tuple[str, int]


@dataclass
class Attempt:
    """A trial's run from one start to the next pause, error or end. Its config is fixed."""

    trial_id: str
    config: dict[str, Any]
    #: The row whose checkpoint it started from.
    parent: Origin | None
    #: Its rows in the history are `first` and the `count - 1` after it.
    first: int
    count: int = 0


class Checkpoint(NamedTuple):
    trial_folder: str
    name: str
    origin: Origin


@dataclass
class Records:
    attempts: dict[str, Attempt] = field(default_factory=dict)
    #: Those that are still there.
    checkpoints: list[Checkpoint] = field(default_factory=list)
    saving_s: float = 0.0
    #: For each trial, its id, status, error, and the config that Tune last knew.
    trials: list[dict[str, Any]] = field(default_factory=list)
    history: pd.DataFrame = field(default_factory=pd.DataFrame)


def read_records(folder: Folder) -> Records:
    records, chunks = Records(), []
    rows: list[dict[str, Any]] = []
    total = 0
    known = {trial.state["trial_id"] for trial in folder.trials if trial.state}
    for trial in sorted(folder.trials, key=lambda t: t.state.get("trial_id", t.name)):
        lines = list(lines_of(folder, trial))
        if not trial.state and lines and lines[0].get("trial_id") in known:
            continue  # The user's copy of a trial's folder.
        attempt: Attempt | None = None
        stint, saved = "", {}
        for line in lines:
            event = line.get(history.EVENT)
            if event == "start":
                config, parent = history.decode(line["config"]), origin_of(line["parent"])
                # By their text, since a config may hold arrays.
                if folder.has_ledger and attempt and repr(attempt.config) == repr(config):
                    own = rows[len(rows) - attempt.count :]
                    repeated = _count_repeated(own, attempt, stint, parent)
                    del rows[len(rows) - repeated :]
                    attempt.count, total = attempt.count - repeated, total - repeated
                attempt, stint = Attempt(line["trial_id"], config, parent, total), line["stint"]
                records.attempts[stint] = attempt
            elif event == "checkpoint":
                saved[line["name"]] = origin_of(line["of"])
                records.saving_s += line["time_s"]
            elif attempt is not None:
                rows.append(line)
                attempt.count += 1
                total += 1
        records.checkpoints += [
            Checkpoint(trial.name, name, origin)
            for name, origin in saved.items()
            if origin is not None and name in trial.entries
        ]
        records.trials.append(_summary(folder, trial, attempt))
        if len(rows) >= _ROWS_A_CHUNK:
            chunks.append(pd.DataFrame(rows))
            rows = []
    if rows:
        chunks.append(pd.DataFrame(rows))
    records.history = _assemble(chunks, list(records.attempts.values()))
    return records


def _count_repeated(
    rows: list[dict[str, Any]], attempt: Attempt, stint: str, restart: Origin | None
) -> int:
    """How many of an attempt's last rows are reported again by a retry from `restart`."""
    if restart is not None and restart[0] == stint:
        return sum(row["training_iteration"] > restart[1] for row in rows)
    return len(rows) if restart == attempt.parent else 0


def origin_of(record: dict[str, Any] | None) -> Origin | None:
    return None if record is None else (record["stint"], record["iteration"])


def config_frame(configs: list[dict[str, Any]]) -> pd.DataFrame:
    def shown(value: Any) -> Any:
        return str(value) if isinstance(value, history.ObjectName | history.Text) else value

    rows = [{k: shown(v) for k, v in history.hyperparameters(c).items()} for c in configs]
    return pd.DataFrame(rows, index=range(len(rows))).add_prefix("config/")


def _summary(folder: Folder, trial: TrialFolder, last: Attempt | None) -> dict[str, Any]:
    error = trial.state.get("error")
    is_stale = trial.was_reused and trial.state.get("status") != "ERROR"
    if "error.txt" in trial.entries and not is_stale and not folder.has_ledger:
        text = folder.read(trial.name, "error.txt").decode(errors="replace")
        error = _COLOUR.sub("", text).strip()
    return {
        "trial_id": last.trial_id if last else trial.state.get("trial_id", trial.name),
        "status": trial.state.get("status") or ("ERROR" if error else "UNKNOWN"),
        "error": error,
        "config": last.config if last else history.decode(trial.state.get("config", {})),
    }


def _assemble(chunks: list[pd.DataFrame], attempts: list[Attempt]) -> pd.DataFrame:
    if not chunks:
        dtypes = {"trial_id": str, "training_iteration": int}
        return pd.DataFrame({name: pd.Series(dtype=dtype) for name, dtype in dtypes.items()})
    frame = pd.concat(chunks, ignore_index=True)
    if "diverged" in frame and (diverged := frame["diverged"].eq(True)).any():
        for column in filter(is_score, frame.columns):
            frame[column] = frame[column].mask(diverged)
    configs = config_frame([attempt.config for attempt in attempts])
    owners = np.repeat(np.arange(len(attempts)), [attempt.count for attempt in attempts])
    # The first is decided after a row is written, and the second is true only of some rows.
    frame = frame.drop(columns=["done", "checkpoint_dir_name"], errors="ignore")
    first = ["trial_id", "training_iteration"]
    parts = [frame[first], frame.drop(columns=first), configs.take(owners).reset_index(drop=True)]
    return pd.concat(parts, axis=1)

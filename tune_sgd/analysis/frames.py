"""Making the `history` and `trials` frames of what the trials' histories hold."""

import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from tune_sgd.storage import history
from tune_sgd.storage.folder import Folder, TrialFolder
from tune_sgd.storage.history_reader import Attempt
from tune_sgd.utils.metrics import CANNOT_PAUSE, is_stand_in

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class TrialState(NamedTuple):
    """What was last written of a trial."""

    trial_id: str
    status: str
    error: str | None
    config: dict[str, Any]


def state_of(folder: Folder, trial: TrialFolder, last: Attempt | None) -> TrialState:
    error = trial.state.get("error")
    is_stale = trial.was_reused and trial.state.get("status") != "ERROR"
    if "error.txt" in trial.entries and not is_stale and folder.ledger is None:
        text = folder.read(trial.name, "error.txt").decode(errors="replace")
        error = _COLOUR.sub("", text).strip()
    return TrialState(
        trial_id=last.trial_id if last else trial.state.get("trial_id", trial.name),
        status=trial.state.get("status") or ("ERROR" if error else "UNKNOWN"),
        error=error,
        config=last.config if last else history.decode(trial.state.get("config", {})),
    )


def config_frame(configs: list[dict[str, Any]]) -> pd.DataFrame:
    def shown(value: Any) -> Any:
        return str(value) if isinstance(value, history.ObjectName | history.Text) else value

    rows = [{k: shown(v) for k, v in history.hyperparameters(c).items()} for c in configs]
    return pd.DataFrame(rows, index=range(len(rows))).add_prefix("config/")


def history_frame(
    chunks: list[pd.DataFrame], configs: pd.DataFrame, counts: list[int]
) -> pd.DataFrame:
    """Joins chunks of results. `configs` and `counts` have each attempt's config and length."""
    if not chunks:
        dtypes = {"trial_id": str, "training_iteration": int}
        return pd.DataFrame({name: pd.Series(dtype=dtype) for name, dtype in dtypes.items()})
    frame = pd.concat(chunks, ignore_index=True)
    if "diverged" in frame and (diverged := frame["diverged"].eq(True)).any():
        for column in frame.columns:
            if any(is_stand_in(str(column), value) for value in frame[column][diverged]):
                frame[column] = frame[column].mask(diverged)
    owners = np.repeat(np.arange(len(counts)), counts)
    # The first is decided after a row is written, and the others are only for Tune.
    frame = frame.drop(columns=["done", "checkpoint_dir_name", CANNOT_PAUSE], errors="ignore")
    first = ["trial_id", "training_iteration"]
    parts = [frame[first], frame.drop(columns=first), configs.take(owners).reset_index(drop=True)]
    return pd.concat(parts, axis=1)


def trials_frame(states: list[TrialState], rows: pd.DataFrame) -> pd.DataFrame:
    about = pd.DataFrame(states, columns=TrialState._fields).drop(columns="config")
    last = rows.drop_duplicates("trial_id", keep="last").filter(regex="^(?!config/)")
    last = last.astype({"trial_id": about["trial_id"].dtype})
    merged = about.merge(last, how="left", on="trial_id", suffixes=("", "_metric"))
    return pd.concat([merged, config_frame([state.config for state in states])], axis=1)

"""Writing a history as CSV or Parquet."""

from pathlib import Path

import pandas as pd
import pyarrow

from tune_sgd.errors import SettingsError
from tune_sgd.utils.files import replacing
from tune_sgd.utils.spreadsheets import inert


def export(history: pd.DataFrame, path: Path) -> None:
    suffix = path.suffix.lower()
    if suffix not in (".csv", ".parquet"):
        raise SettingsError(
            f"Cannot tell what to write to {path}. End its name in .csv or .parquet."
        )
    frame = history.copy(deep=False)
    for name in frame.select_dtypes(exclude=["number", "bool"]):
        frame[name] = frame[name].map(inert) if suffix == ".csv" else _of_one_type(frame[name])
    with replacing(path) as partial:
        if suffix == ".csv":
            frame.rename(columns=inert).to_csv(partial, index=False)
        else:
            frame.to_parquet(partial, index=False)


def _of_one_type(column: pd.Series) -> pd.Series:
    try:
        pyarrow.array(column, from_pandas=True)
    except (pyarrow.ArrowException, OverflowError):
        return column.map(str, na_action="ignore")
    return column

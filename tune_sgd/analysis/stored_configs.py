"""Configs as the history holds them, made fit to be trained or returned."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

from tune_sgd.analysis.result_table import ResultTable
from tune_sgd.errors import SettingsError
from tune_sgd.storage import history


def with_objects(config: dict[str, Any], whole: Mapping[str, Any]) -> dict[str, Any]:
    """`config`, with what the history holds only by name or as text taken from `whole`."""
    filled = copy.copy(config)
    for key in config.keys() & whole.keys():
        value = config[key]
        if history.holds(value, history.ObjectName) or history.holds(value, history.Text):
            # `whole` is the trial's last config, which PBT may have changed since.
            if repr(history.decode(history.encode(whole[key]))) == repr(value):
                filled[key] = whole[key]
            elif isinstance(value, dict) and isinstance(whole[key], Mapping):
                filled[key] = with_objects(value, whole[key])
    return filled


def all_but(config: Mapping[str, Any], given: set[str]) -> dict[str, Any]:
    """`config` without the objects that it has only by name. Raises unless those are `given`."""
    filled = {}
    for key, value in config.items():
        if not history.holds(value, history.ObjectName):
            filled[key] = without_objects(value)
        elif key in history.GROUPS and isinstance(value, dict):
            filled[key] = all_but(value, given)
        elif key not in given:
            raise SettingsError(
                f"The winner has {key}={value}, which the history holds only by name. Give it to "
                f"best_trainer: as {key}=... if it is a setting, else as config={{{key!r}: ...}}."
            )
    return filled


def without_keys(config: dict[str, Any], names: set[str], prefix: str = "") -> dict[str, Any]:
    """`config` without the hyperparameters `names`, which are spelt as in the frames' columns."""
    kept = {key: value for key, value in config.items() if f"{prefix}{key}" not in names}
    for key, value in kept.items():
        if names and isinstance(value, dict):
            inner = "" if key in history.GROUPS and not prefix else f"{prefix}{key}/"
            kept[key] = type(value)(without_keys(value, names, inner))
    return kept


def without_objects(value: Any) -> Any:
    """A copy of `value` without what the history holds only by name."""
    if isinstance(value, dict):
        kept = {
            k: v
            for k, v in value.items()
            if isinstance(v, dict) or not history.holds(v, history.ObjectName)
        }
        return type(value)({key: without_objects(item) for key, item in kept.items()})
    if isinstance(value, list | tuple | set):
        return type(value)(map(without_objects, value))
    return str(value) if isinstance(value, history.Text) else copy.copy(value)


def warn_if_changed(results: ResultTable, checksums: Mapping[str, str]) -> None:
    """`checksums` are those of the trainable that the user gives for the sweep's own."""
    from tune_sgd.trial.checksums import differ

    ledger = results.folder.ledger
    old = ledger.about.get("trainable", {}) if ledger else {}
    changed = [n for n, new in checksums.items() if old and (n not in old or differ(old[n], new))]
    if changed:
        warnings.warn(
            f"{', '.join(changed)} changed since the sweep, so the winner may score otherwise.",
            stacklevel=3,
        )

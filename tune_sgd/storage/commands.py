"""Commands to a sweep, as files in its folder. Each is checked against the ledger as it is given.

The ledger names each command that has taken effect, so a kill can neither lose nor repeat one.
"""

import base64
import json
import pickle
import time
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from tune_sgd.errors import SettingsError, did_you_mean
from tune_sgd.storage import heartbeat, history
from tune_sgd.storage.ledger import OPEN_ENDS, Ledger, TrialRecord, read_ledger
from tune_sgd.utils.configs import leaves
from tune_sgd.utils.files import replacing
from tune_sgd.utils.metrics import CANNOT_PAUSE, is_number

FOLDER = ".tune_sgd_commands"


class StopTrial(NamedTuple):
    """Ends a trial for good, after its current iteration and with that checkpoint."""

    trial_id: str


class StopSweep(NamedTuple):
    """Ends this call once each running trial has saved an iteration. The next call goes on."""


class AddConfig(NamedTuple):
    """Runs a config next. What it leaves out is drawn, or taken from the trial `start_from`."""

    config: dict[str, Any]
    start_from: str | None = None


Command = StopTrial | StopSweep | AddConfig


def stop(folder: Path, trial_id: str | None) -> str:
    """Gives the command, and returns what to tell the user."""
    ledger = read_ledger(folder)
    if trial_id is None:
        file = _write(folder, {"command": "stop", "trial": None})
        if heartbeat.read(folder) is None:
            undo = f"To take that back, delete {file}"
            return f"The sweep is not running, so its next call will end at once. {undo}"
        return "The sweep will end after the current iterations. Run it again to go on."
    if trial_named(ledger, trial_id).end not in OPEN_ENDS:
        return f"Trial {trial_id} has already ended."
    _write(folder, {"command": "stop", "trial": trial_id})
    return _when(folder, f"Trial {trial_id} will stop")


def add(folder: Path, config: Mapping[str, Any], start_from: str | None) -> str:
    """Gives the command, and returns what to tell the user."""
    ledger = read_ledger(folder)
    if not isinstance(config, Mapping):
        raise SettingsError(f"config={config!r} cannot be used. Give a dict, as in {{'lr': 0.01}}.")
    known = known_values(ledger)
    for path, value in leaves(config):
        _check_value(path, value, known)
    if start_from is not None:
        last_checkpoint(folder, ledger, start_from)
    pickled = base64.b64encode(cloudpickle.dumps(dict(config))).decode()
    _write(folder, {"command": "add", "pickled": pickled, "trial": start_from})
    return _when(folder, "The config will run")


def waiting(folder: Path) -> list[Path]:
    """The commands' files, oldest first. The ledger knows a command by its file's stem."""
    return sorted((folder / FOLDER).glob("*.json"))


def read(file: Path) -> Command:
    given = json.loads(file.read_bytes())
    if given["command"] == "add":
        return AddConfig(pickle.loads(base64.b64decode(given["pickled"])), given["trial"])
    return StopSweep() if given["trial"] is None else StopTrial(given["trial"])


def trial_named(ledger: Ledger, trial_id: str) -> TrialRecord:
    if not isinstance(trial_id, str) or trial_id not in ledger.trials:
        ids = [*ledger.trials]
        ending = [name for name in ids if name.endswith(str(trial_id).zfill(5))]
        fix = f"Its ids go from {ids[0]} to {ids[-1]}." if ids else "It has none yet."
        fix = f"Did you mean {ending[0]}?" if ending else fix
        raise SettingsError(f"The sweep has no trial {trial_id!r}. {fix}")
    return ledger.trials[trial_id]


def last_checkpoint(folder: Path, ledger: Ledger, trial_id: str) -> tuple[Path, int]:
    """The newest of a trial's checkpoints that is still there, and its iteration."""
    trial = trial_named(ledger, trial_id)
    start = f"No trial can start from {trial_id}"
    if CANNOT_PAUSE in trial.result:
        raise SettingsError(f"{start}, since it is a script, or its code cannot be restored.")
    if trial.end == "done":
        raise SettingsError(f"{start}, since its loop is over, so nothing is left to train.")
    for event in reversed(ledger.events):
        checkpoint = folder / trial_id / event.get("checkpoint", "")
        if event.get("id") == trial_id and "checkpoint" in event and checkpoint.is_dir():
            return checkpoint, event["result"]["training_iteration"]
    fix = " A sweep with keep=None keeps all." * bool(trial.checkpoint)
    raise SettingsError(f"{start}, since it has no checkpoint.{fix}")


def known_values(ledger: Ledger) -> dict[tuple[str, ...], list[Any]]:
    """For the path of each key of the sweep's configs, the values that trials have had."""
    known: dict[tuple[str, ...], list[Any]] = {}
    for trial in ledger.trials.values():
        for path, value in leaves(history.decode(trial.config)):
            known.setdefault(path, []).append(value)
    names = {"/".join(map(str, path)) for path in known}
    unseen = [name for name in ledger.about.get("space", ()) if name not in names]
    return known | {tuple(name.split("/")): [] for name in unseen}


def unknown_key(name: str, known: Iterable[str]) -> SettingsError:
    names = [*known]
    guess = did_you_mean(name, names)
    return SettingsError(f"The sweep has no key {name!r}.{guess} It has: {', '.join(names)}.")


def _check_value(path: tuple[Any, ...], value: Any, known: Mapping[Any, list[Any]]) -> None:
    name = ".".join(map(str, path))
    if path[-1] == "grid_search" or type(value).__module__ == "ray.tune.search.sample":
        raise SettingsError(f"{name} is a range. An added config takes one value for each key.")
    if path not in known:
        names = [".".join(map(str, each)) for each in known]
        if name in names:
            raise SettingsError(f"Nest {name!r} in dicts exactly as the sweep's space does.")
        raise unknown_key(name, names)
    seen = known[path]
    if isinstance(value, str) and seen and all(map(is_number, seen)):
        raise SettingsError(
            f"{name}={value!r} cannot be used. Give a number, such as {seen[0]:.2g}."
        )
    if isinstance(value, str) and seen and all(isinstance(v, history.ObjectName) for v in seen):
        raise SettingsError(
            f"{name}={value!r} is text, but this key takes an object. Give that to Experiment.add."
        )


def _when(folder: Path, what: str) -> str:
    if heartbeat.read(folder) is None:
        return f"{what} at the sweep's next call. It is not running now."
    return f"{what} as soon as it can."


def _write(folder: Path, command: dict[str, Any]) -> Path:
    file = folder / FOLDER / f"{time.time_ns()}_{uuid.uuid4().hex[:8]}.json"
    with replacing(file) as partial:
        partial.write_text(json.dumps(command))
    return file

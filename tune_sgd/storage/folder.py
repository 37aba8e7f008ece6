"""Finding an experiment's folder and its trials, on any filesystem. Nothing is unpickled."""

import collections
import json
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow
import pyarrow.fs
from pyarrow.fs import FileSystem

from tune_sgd.errors import TuneSGDError, warn
from tune_sgd.storage import history, ledger
from tune_sgd.storage.ledger import Ledger

#: Begins the name of each of Tune's snapshots.
SNAPSHOT_PREFIX = "experiment_state-"
_TRIAL_FILES = (history.PREFIX, "result.json", "params.json", "error.txt")


@dataclass
class TrialFolder:
    """A trial's folder, and what Tune's snapshot or the ledger says of the trial."""

    name: str
    #: The names of its files and folders.
    entries: list[str] = field(default_factory=list)
    #: The trial's id, status and config. Empty if it is newer than Tune's last snapshot.
    state: dict[str, Any] = field(default_factory=dict)
    #: The trial that belongs to the sweep, if that is known.
    trial_id: str | None = None
    #: Whether another sweep's trial has used this folder too.
    was_reused: bool = False


class Folder:
    """An experiment's folder, for reading.

    `own` has the trial's id in each of the sweep's folders, and `mode` its mode, if the caller
    knows them. Earlier sweeps of the same name may have left their trials here too.
    """

    def __init__(
        self,
        location: str | Path,
        filesystem: FileSystem | None = None,
        own: dict[str, str | None] | None = None,
        mode: str | None = None,
    ) -> None:
        #: The path or URI as the user knows it.
        self.location = str(location).rstrip("/") or "/"
        self.filesystem, self.root = _open(self.location, filesystem)
        self.name = posixpath.basename(self.root)
        #: The goal that the sweep was run with, if any. The first release stored no mode.
        self.metric: str | None = None
        self.mode = mode
        #: None unless `sweep` ran the experiment.
        self.ledger: Ledger | None = None
        entries = self._list()
        if ledger.FILE in entries[""]:
            self.trials = self._trials_in_ledger(entries)
        else:
            self.trials = self._trials_in_snapshots(entries, own)

    def read(self, *parts: str) -> bytes:
        path = posixpath.join(self.root, *parts)
        with self.filesystem.open_input_stream(path, compression=None) as stream:
            return bytes(stream.read())

    def path_of(self, *parts: str) -> Path | str:
        if self.filesystem.type_name == "local":
            return Path(self.root, *parts)
        return posixpath.join(self.location, *parts)

    def _trials_in_snapshots(
        self, entries: dict[str, list[str]], own: dict[str, str | None] | None
    ) -> list[TrialFolder]:
        states = _snapshots_in(entries[""])
        trials = {
            name: TrialFolder(name, sorted(names))
            for name, names in entries.items()
            if name and any(each.startswith(_TRIAL_FILES) for each in names)
        }
        newest, *older = list(self._read_snapshots(states)) or [{}]
        earlier = {name: state for snapshot in reversed(older) for name, state in snapshot.items()}
        for name, state in (earlier | newest).items():
            trial = trials.setdefault(name, TrialFolder(name))
            before = earlier.get(name, state)
            trial.trial_id = (own or {}).get(name) or state["trial_id"]
            trial.state = state if state["trial_id"] == trial.trial_id else before
            trial.was_reused = before["trial_id"] != state["trial_id"]
        if not trials and not states:
            sweeps = [name for name, names in entries.items() if _snapshots_in(names)]
            hint = "Give the folder that holds the trials' folders."
            if sweeps:
                hint = f"Did you mean {posixpath.join(self.location, max(sweeps))}?"
            raise TuneSGDError(f"{self.location} is not a Tune experiment. {hint}")
        if own is None:
            own = dict.fromkeys(trials.keys() - (earlier.keys() - newest.keys()))
            if len(own) < len(trials):
                warn(
                    f"Left out {len(trials) - len(own)} trials of earlier sweeps in "
                    f"{self.location}. Give each sweep a name of its own."
                )
        return [trial for name, trial in trials.items() if name in own]

    def _trials_in_ledger(self, entries: dict[str, list[str]]) -> list[TrialFolder]:
        book = Ledger(self.read(ledger.FILE))
        self.ledger = book
        given = book.about.get("arguments", {})
        self.metric = given.get("metric")
        self.mode = given.get("mode")
        # A folder that a whole ledger does not name is the user's, whatever it holds.
        trials = {
            name: TrialFolder(name, sorted(names))
            for name, names in entries.items()
            if name in book.trials
            or (book.damaged and name and any(map(history.FILE_NAME.fullmatch, names)))
        }
        for name, each in book.trials.items():
            state = {"status": each.status, "config": each.config, "error": each.error}
            trials.setdefault(name, TrialFolder(name)).state = {"trial_id": name, **state}
        if book.damaged:
            warn(f"Skipped the damaged line {book.damaged[0]} of {ledger.FILE}, and what needs it.")
        return list(trials.values())

    def _list(self) -> dict[str, list[str]]:
        """The entries of the folder, under "", and of each folder in it."""

        def inside(path: str) -> list[pyarrow.fs.FileInfo]:
            selector = pyarrow.fs.FileSelector(path, allow_not_found=True)
            return list(self.filesystem.get_file_info(selector))

        try:
            kind = self.filesystem.get_file_info(self.root).type
            if kind != pyarrow.fs.FileType.Directory:
                what = "is a file" if kind == pyarrow.fs.FileType.File else "does not exist"
                raise TuneSGDError(f"{self.location} {what}. Give the folder of a Tune experiment.")
            entries = collections.defaultdict(list)
            for entry in inside(self.root):
                entries[""].append(entry.base_name)
                if entry.type == pyarrow.fs.FileType.Directory and entry.base_name[:1] != ".":
                    entries[entry.base_name] = [each.base_name for each in inside(entry.path)]
        except OSError as error:
            raise TuneSGDError(f"Cannot read {self.location}: {error}") from error
        return entries

    def _read_snapshots(self, names: list[str]) -> Iterator[dict[str, dict[str, Any]]]:
        """The trials' states by folder, in each of Tune's runs and restores, newest first."""
        wanted = ("trial_id", "status", "config")
        for name in reversed(names):
            try:
                snapshot = json.loads(self.read(name))
                states = (json.loads(trial[0]) for trial in snapshot["trial_data"])
                trials = {
                    s["relative_logdir"] or s["trial_id"]: {k: s[k] for k in wanted} for s in states
                }
                metric, mode = snapshot["runner_data"].get(history.GOAL_KEY) or (None, None)
                if self.metric is None:
                    self.metric = snapshot["runner_data"].get("_metric") or metric
                    self.mode = self.mode or mode
            except (ValueError, KeyError, OSError):
                continue  # A running sweep may be writing it.
            yield trials


def _snapshots_in(names: list[str]) -> list[str]:
    return sorted(name for name in names if name.startswith(SNAPSHOT_PREFIX))


def _open(location: str, filesystem: FileSystem | None) -> tuple[FileSystem, str]:
    if filesystem is not None and filesystem.type_name != "local":
        return filesystem, location.split("://")[-1]
    if location.startswith("file://"):
        location = unquote(location.removeprefix("file://"))
    if "://" not in location:
        return pyarrow.fs.LocalFileSystem(), Path(location).expanduser().resolve().as_posix()
    try:
        return FileSystem.from_uri(location)  # type: ignore[no-any-return]
    except (pyarrow.ArrowException, OSError) as error:
        raise TuneSGDError(f"Cannot open {location}: {error}") from error

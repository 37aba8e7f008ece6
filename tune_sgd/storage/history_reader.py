"""Reading a trial's history. Damaged lines are named in a warning, and left out."""

import contextlib
import itertools
import json
from dataclasses import dataclass, field
from typing import Any

from tune_sgd.errors import TuneSGDError, warn
from tune_sgd.storage import history
from tune_sgd.storage.folder import Folder, TrialFolder

Line = dict[str, Any]
#: An attempt's id, and one of its iterations.
Origin = tuple[str, int]
_RESULT = {"trial_id": str, "training_iteration": (int, float)}
_START = {"format": int, "stint": str, "trial_id": str, "config": dict}
_CHECKPOINT = {"name": str, "time_s": (int, float)}
_ORIGIN = {"stint": str, "iteration": (int, float)}


@dataclass
class Attempt:
    """A trial's run from one start to the next pause, error or end. Its config is fixed."""

    id: str
    trial_id: str
    config: dict[str, Any]
    #: The result whose checkpoint the attempt started from.
    parent: Origin | None = None
    start_time: float = 0.0
    results: list[Line] = field(default_factory=list)
    #: Its checkpoint events.
    saves: list[Line] = field(default_factory=list)


def read_attempts(folder: Folder, trial: TrialFolder) -> list[Attempt]:
    """A trial's attempts, oldest first."""
    found = []
    if names := list(filter(history.FILE_NAME.fullmatch, trial.entries)):
        found = _from_history(folder, trial, names)
    elif "result.json" in trial.entries:
        found = _from_tunes_log(folder, trial)
    # With fixed folder names, a rerun appends to the history of an earlier sweep's trial.
    attempts = [each for each in found if each.trial_id == (trial.trial_id or found[-1].trial_id)]
    trial.was_reused |= len(attempts) < len(found)
    if folder.ledger is not None:
        for failed, retry in itertools.pairwise(attempts):
            _drop_repeated(failed, retry)
    return attempts


def origin_of(record: Line | None) -> Origin | None:
    return None if record is None else (record["stint"], record["iteration"])


def _drop_repeated(failed: Attempt, retry: Attempt) -> None:
    """Drops the results that a retry reports again, so that a `sweep` has each once."""
    # By their text, since a config may hold arrays.
    if repr(failed.config) != repr(retry.config):
        return
    if retry.parent is not None and retry.parent[0] == failed.id:
        last = retry.parent[1]
        failed.results = [row for row in failed.results if row["training_iteration"] <= last]
    elif retry.parent == failed.parent:
        failed.results = []


def _from_history(folder: Folder, trial: TrialFolder, names: list[str]) -> list[Attempt]:
    attempts: dict[str, Attempt] = {}
    attempt = None
    orphans = 0
    seen: set[tuple[str | None, str]] = set()
    for line in (line for name in names for line in _parse(folder, trial, name)):
        if isinstance(line, str):
            # What follows a damaged start would pass for rows of the config before it.
            attempt = None if '"start"' in line or '"parent"' in line else attempt
            continue
        event = line.get(history.EVENT)
        if event == "start":
            attempt = attempts.setdefault(line["stint"], _started_by(line))
            continue
        if len(names) > 1:
            # A write that failed is made again in a new file, though it may have got through.
            key = (attempt.id if attempt else None, repr(line))
            if key in seen:
                continue
            seen.add(key)
        if attempt is not None:
            (attempt.saves if event else attempt.results).append(line)
        elif event is None:
            orphans += 1
    if orphans:
        warn(
            f"Left out {orphans} results of {trial.name}, because the start line that holds their "
            "config is damaged or missing. Restore its history from a copy."
        )
    # One file is in order as it is, even if the machines' clocks disagree.
    return sorted(attempts.values(), key=lambda each: each.start_time if len(names) > 1 else 0)


def _started_by(start: Line) -> Attempt:
    config = history.decode(start["config"])
    parent = origin_of(start["parent"])
    return Attempt(start["stint"], start["trial_id"], config, parent, history.start_time(start))


def _from_tunes_log(folder: Folder, trial: TrialFolder) -> list[Attempt]:
    """For a trainable that is not ours. Each change of the config begins an attempt."""
    rows = [row for row in _parse(folder, trial, "result.json") if not isinstance(row, str)]
    runs = itertools.groupby(rows, lambda row: (row["trial_id"], row.pop("config", {})))
    return [
        Attempt(f"{trial.name}/{number}", trial_id, history.decode(config), results=list(results))
        for number, ((trial_id, config), results) in enumerate(runs)
    ]


def _parse(folder: Folder, trial: TrialFolder, name: str) -> list[Line | str]:
    """A file's lines as dicts. A damaged line stays text."""
    content = folder.read(trial.name, name)
    texts = [text.decode("utf-8-sig", errors="replace") for text in content.splitlines()]
    # As one document, if it is whole, the rows share their keys and parse much faster.
    with contextlib.suppress(ValueError):
        whole: list[Any] = json.loads(f"[{','.join(filter(str.strip, texts))}]")
        if all(_is_sound(line, folder) for line in whole):
            return whole
    lines: list[Line | str] = []
    for number, text in enumerate(texts, 1):
        if not text.strip():
            continue
        with contextlib.suppress(ValueError):
            if _is_sound(line := json.loads(text), folder):
                lines.append(line)
                continue
        lines.append(text)
        # A line that a kill cut short has no line end, unless the next start has added one.
        is_cut = '"start"' in texts[number] if number < len(texts) else content[-1] not in b"\r\n"
        if not is_cut:
            warn(f"Skipped the damaged line {number} of {trial.name}/{name}.")
    return lines


def _is_sound(line: Any, folder: Folder) -> bool:
    if not isinstance(line, dict):
        return False
    event = line.get(history.EVENT)
    if event == "start":
        if isinstance(line.get("format"), int) and line["format"] > history.FORMAT_VERSION:
            raise TuneSGDError(
                f"{folder.location} has history format {line['format']}, newer than the format "
                f"{history.FORMAT_VERSION} that this version reads. Upgrade tune_sgd."
            )
        return _has(line, _START) and _has_origin(line, "parent")
    if event == "checkpoint":
        return _has(line, _CHECKPOINT) and _has_origin(line, "of")
    return event is None and _has(line, _RESULT)


def _has(value: Any, fields: dict[str, Any]) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(k), fields[k]) for k in fields)


def _has_origin(line: Line, name: str) -> bool:
    return name in line and (line[name] is None or _has(line[name], _ORIGIN))

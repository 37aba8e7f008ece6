"""The lines of a trial's history. Those that are damaged are named, and left out."""

import contextlib
import itertools
import json
from collections.abc import Iterator
from typing import Any

from tune_sgd.analysis.folder import Folder, TrialFolder
from tune_sgd.errors import TuneSGDError, warn
from tune_sgd.storage import history

Line = dict[str, Any]
_RESULT = {"trial_id": str, "training_iteration": (int, float)}
_START = {"format": int, "stint": str, "trial_id": str, "config": dict}
_CHECKPOINT = {"name": str, "time_s": (int, float)}
_ORIGIN = {"stint": str, "iteration": (int, float)}


def lines_of(folder: Folder, trial: TrialFolder) -> Iterator[Line]:
    """A trial's valid lines. Each result follows the start event of its own attempt."""
    names = list(filter(history.FILE_NAME.fullmatch, trial.entries))
    lines: list[Line] = []
    if names:
        lines = list(_history(folder, trial, names))
    elif "result.json" in trial.entries:
        lines = list(_another_trainables(folder, trial))
    # With fixed folder names, a rerun appends to the history of an earlier sweep's trial.
    ids = [line["trial_id"] for line in lines if line.get(history.EVENT) == "start"]
    wanted, is_wanted = trial.trial_id or (ids and ids[-1]), True
    for line in lines:
        if line.get(history.EVENT) == "start":
            is_wanted = line["trial_id"] == wanted
            trial.was_reused |= not is_wanted
        if is_wanted:
            yield line


def _history(folder: Folder, trial: TrialFolder, names: list[str]) -> Iterator[Line]:
    attempts: dict[str, list[Line]] = {}
    stint, orphans = None, 0
    seen: set[tuple[str | None, str]] = set()
    for name in names:
        for line in _parse(folder, trial, name):
            if isinstance(line, str):
                # What follows a damaged start would pass for rows of the config before it.
                stint = None if '"start"' in line or '"parent"' in line else stint
                continue
            event = line.get(history.EVENT)
            stint = line["stint"] if event == "start" else stint
            if len(names) > 1:
                # A write that failed is made again in a new file, though it may have got through.
                if (key := (stint, repr(line))) in seen:
                    continue
                seen.add(key)
            if stint is not None:
                attempts.setdefault(stint, []).append(line)
            elif event is None:
                orphans += 1
    if orphans:
        warn(
            f"Left out {orphans} results of {trial.name}, because the start line that holds their "
            "config is damaged or missing. Restore its history from a copy."
        )
    ordered = list(attempts.values())
    if len(names) > 1:
        # One file is in order as it is, even if the machines' clocks disagree.
        ordered.sort(key=lambda lines: history.start_time(lines[0]))
    return itertools.chain.from_iterable(ordered)


def _another_trainables(folder: Folder, trial: TrialFolder) -> Iterator[Line]:
    last = None
    for number, row in enumerate(_parse(folder, trial, "result.json")):
        if isinstance(row, str):
            continue
        own = row.pop("config", {})
        if (own, row["trial_id"]) != last:
            last = own, row["trial_id"]
            start = {"stint": f"{trial.name}/{number}", "trial_id": row["trial_id"]}
            yield {history.EVENT: "start", "config": own, "parent": None, **start}
        yield row


def _parse(folder: Folder, trial: TrialFolder, name: str) -> list[Line | str]:
    """A line that is damaged stays text."""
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
        _check_format(line, folder)
        return _has(line, _START) and _has_origin(line, "parent")
    if event == "checkpoint":
        return _has(line, _CHECKPOINT) and _has_origin(line, "of")
    return event is None and _has(line, _RESULT)


def _has(value: Any, fields: dict[str, Any]) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(k), fields[k]) for k in fields)


def _has_origin(line: Line, name: str) -> bool:
    return name in line and (line[name] is None or _has(line[name], _ORIGIN))


def _check_format(start: Line, folder: Folder) -> None:
    if isinstance(start.get("format"), int) and start["format"] > history.FORMAT_VERSION:
        raise TuneSGDError(
            f"{folder.location} has history format {start['format']}, newer than the format "
            f"{history.FORMAT_VERSION} that this version reads. Upgrade tune_sgd."
        )

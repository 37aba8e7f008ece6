"""What a script's process tells its replica. It goes among the output, to keep their order."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

#: Begins a line of JSON, which the trial's log leaves out.
MARK = b"\0tune_sgd:"
#: Set for a script and for whatever it starts.
TRIAL_VARIABLE = "TUNE_SGD_SCRIPT"

_LINE = re.compile(r"\[tune-metric\]:?\s*(\{.*\})")
_NUMBER = re.compile(
    r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|nan|inf(?:inity)?)", re.IGNORECASE
)
_NOT_FINITE = r"(?<![\w.])-?(?:nan|inf|infinity)\b"
#: What a pattern such as `([\d.]+)` would cut short or pass over.
_UNUSUAL = re.compile(
    rf"{_NOT_FINITE}|(?<![\w.])-?[\d.]+e[-+]?\d+|(?<![\w.)])-\d+\.?\d*", re.IGNORECASE
)
_STAND_IN = "1.0"
_COLOUR = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")


def send(fd: int, **message: Any) -> None:
    content = MARK + json.dumps(message).encode() + b"\n"
    while content:
        content = content[os.write(fd, content) :]


def numbers_in(values: Mapping[Any, Any], prefix: str = "") -> dict[str, float]:
    """The single numbers among logged values. A nested key is written with dots, as wandb does."""
    numbers: dict[str, float] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            numbers |= numbers_in(value, f"{prefix}{key}.")
            continue
        is_one = hasattr(value, "item") and all(n == 1 for n in getattr(value, "shape", [0]))
        if isinstance(value := value.item() if is_one else value, int | float):
            numbers[f"{prefix}{key}"] = value
    return numbers


class PrintedMetrics:
    """Reads metrics from the lines that a script prints."""

    def __init__(self, patterns: Mapping[str, str]) -> None:
        self._patterns = {key: re.compile(pattern) for key, pattern in patterns.items()}

    def of(self, line: str) -> dict[str, float]:
        """Only what a terminal would show counts, so no earlier state of a progress bar does."""
        line = line.rstrip("\r\n").rpartition("\r")[2]
        line = _COLOUR.sub("", line) if "\x1b" in line else line
        numbers = {}
        if "[tune-metric]" in line and (found := _LINE.search(line)):
            numbers = _from_json(found[1])
        if self._patterns:
            usual, originals = _with_usual_numbers(line)
            for key, pattern in self._patterns.items():
                value = _matched(pattern, usual, originals) if originals else None
                if (value := _matched(pattern, line, {}) if value is None else value) is not None:
                    numbers[key] = value
        return numbers


def _from_json(text: str) -> dict[str, float]:
    """An f-string writes `nan` and Python's quotes, where JSON has others."""
    spelt = re.sub(r"(?<=[:\s-])nan\b(?!['\"])", "NaN", text)
    spelt = re.sub(r"(?<=[:\s-])inf\b(?!['\"])", "Infinity", spelt)
    try:
        return numbers_in(json.loads(spelt if '"' in spelt else spelt.replace("'", '"')))
    except ValueError:
        return {}


def _with_usual_numbers(line: str) -> tuple[str, dict[int, str]]:
    """The line with a stand-in for each unusual number, and those numbers by their new places."""
    originals = {}
    shift = 0
    for each in _UNUSUAL.finditer(line):
        originals[each.start() + shift] = each[0]
        shift += len(_STAND_IN) - len(each[0])
    return _UNUSUAL.sub(_STAND_IN, line) if originals else line, originals


def _matched(pattern: re.Pattern[str], line: str, originals: Mapping[int, str]) -> float | None:
    found = pattern.search(line)
    if found is None or found[1] is None or not (number := _NUMBER.search(found[1])):
        return None
    text = originals.get(found.start(1) + number.start(), number[0])
    return float(text) if _NUMBER.fullmatch(text) else None

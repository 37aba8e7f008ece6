"""The script runner's settings. They import no torch."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import PurePath
from typing import Any

from tune_sgd.script.command import checked_command
from tune_sgd.settings.checks import check_dict, refuse
from tune_sgd.settings.declaration import setting
from tune_sgd.settings.groups import ReplicaSettings, RunSettings, TrialSettings

#: In place of a result, the key of the message that says how the script has failed.
FAILURE = "tune_sgd_failure"
#: Escapes and sets are found too, so that a parenthesis in them is passed over.
_PARENTHESES = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]])*\]|\(\?(?!P<)|[()]")


def _check_path(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise refuse(name, value, "Give a path, such as 'train.py'.")
    return os.path.expanduser(str(value))


def _check_patterns(name: str, value: Any) -> dict[str, str]:
    patterns = {
        key: getattr(each, "pattern", each) for key, each in check_dict(name, value).items()
    }
    for key, pattern in patterns.items():
        try:
            groups = re.compile(pattern).groups
        except (re.error, TypeError) as error:
            raise refuse(f"{name}[{key!r}]", pattern, f"It is no pattern: {error}.") from None
        if not groups:
            raise refuse(f"{name}[{key!r}]", pattern, r"Put the number in a group: 'loss (\S+)'.")
        if _outer_groups(pattern) > 1:
            fix = "Only the number may be in a group. Write any other as (?:...)."
            raise refuse(f"{name}[{key!r}]", pattern, fix)
    return patterns


def _outer_groups(pattern: str) -> int:
    """How many groups capture text outside any other."""
    count = 0
    is_capturing: list[bool] = []
    for token in _PARENTHESES.findall(pattern):
        if token.startswith("("):
            count += token == "(" and not any(is_capturing)
            is_capturing.append(token == "(")
        elif token == ")":
            del is_capturing[-1:]
    return count


def _check_folders(name: str, value: Any) -> tuple[str, ...]:
    folders = value if isinstance(value, list | tuple) else [value]
    paths = [PurePath(os.path.normpath(_check_path(name, each))) for each in folders]
    if any(path.is_absolute() or not path.parts for path in paths):
        raise refuse(name, value, "Give folders as the script names them, such as 'data'.")
    return tuple(map(str, paths))


def _refuse_growth(name: str, value: Any) -> None:
    raise refuse(name, value, "A script cannot move to more workers while it runs.")


@dataclass(frozen=True)
class ScriptSettings(TrialSettings, ReplicaSettings, RunSettings):
    """What `tune_sgd.script.as_trainable` takes."""

    runner = "tune_sgd.script.runner:ScriptRunner"
    has_flat_names = False
    unchecked = ("workers", "pause", "keys", "files")
    trains_in_replica = False

    program: str | None = setting(None, _check_path, required=True)
    """The script's file."""
    _: KW_ONLY
    command: Sequence[str] | None = setting(
        None, checked_command, shown="``${env} ${interpreter} ${program} ${args}``"
    )
    """The words of the command, with `macros <scripts.rst#the-command>`__."""
    metrics: Mapping[str, str] = setting({}, _check_patterns, shown="none")
    """For each metric that the script prints, a regular expression with the number in a group."""
    shared: Sequence[str] = setting((), _check_folders, shown="none")
    """Folders that all trials write, such as a download's."""
    working_folder: str | None = setting(None, _check_path, shown="the current one")
    """Where you would run the script."""
    max_workers: int | None = setting(None, _refuse_growth, flat=False)
    """Refused."""

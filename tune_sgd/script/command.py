"""A trial's command line, from the macros of a Weights & Biases sweep file. No shell sees it."""

import json
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tune_sgd.errors import warn
from tune_sgd.settings.checks import refuse
from tune_sgd.utils.configs import leaves

DEFAULT = ("${env}", "${interpreter}", "${program}", "${args}")
#: The words that each of these macros gives for one key and its value.
_ARGUMENTS: dict[str, Callable[[str, Any], list[str]]] = {
    "args": lambda key, value: [f"--{key}={value}"],
    "args_no_hyphens": lambda key, value: [f"{key}={value}"],
    "args_no_equals": lambda key, value: [f"--{key}", str(value)],
    "args_append_hydra": lambda key, value: [f"+{key}={value}"],
    "args_override_hydra": lambda key, value: [f"++{key}={value}"],
    "args_no_boolean_flags": lambda key, value: (
        [f"--{key}"] * value if isinstance(value, bool) else [f"--{key}={value}"]
    ),
}
_OTHERS = ("env", "interpreter", "program", "args_json", "args_json_file")
_WHOLE_WORD = re.compile(r"\$\{([^{}]*)\}")
#: These may stand inside a word. Any other `${...}` there is the script's own, as for Hydra.
_INSIDE = re.compile(r"\$\{(trial_dir|envvar:[^{}]+|value:[^{}]+)\}")


def checked_command(name: str, value: Any) -> tuple[str, ...]:
    words = shlex.split(value) if isinstance(value, str) else value
    if not isinstance(words, list | tuple) or not words:
        raise refuse(
            name, value, "Give a list of words, such as ['python', 'train.py', '${args}']."
        )
    for word in words:
        if not isinstance(word, str | int | float | os.PathLike):
            raise refuse(
                f"{name}'s word", word, "Give text or a number. In YAML, put it in quotes."
            )
        macro = _WHOLE_WORD.fullmatch(str(word))
        if macro and macro[1] not in (*_ARGUMENTS, *_OTHERS) and not _INSIDE.fullmatch(macro[0]):
            known = ", ".join([*_OTHERS, *_ARGUMENTS, "trial_dir", "envvar:NAME", "value:KEY"])
            raise refuse(f"{name}'s macro", word, f"The macros are {known}.")
    return tuple(map(str, words))


def with_variables(command: Sequence[str]) -> list[str]:
    """Fills in `${envvar:NAME}`. Call it in the driver, whose variables a replica may lack."""

    def value_of(macro: re.Match[str]) -> str:
        if macro[1] not in os.environ:
            warn(f"The variable {macro[1]} is not set, so the command has its name in its place.")
        return os.getenv(macro[1], macro[1])

    return [re.sub(r"\$\{envvar:([^{}]+)\}", value_of, word) for word in command]


def expanded(
    command: Sequence[str], program: str, config: Mapping[str, Any], folder: str, json_file: str
) -> list[str]:
    """A nested key is written with dots. `folder` is the trial's."""
    values = {".".join(map(str, path)): value for path, value in leaves(config)}
    others = {"env": [], "interpreter": [sys.executable], "program": [program]}
    others |= {"args_json": [json.dumps(config, default=str)], "args_json_file": [json_file]}

    def inside(macro: re.Match[str]) -> str:
        if macro[1] == "trial_dir":
            return folder
        if (key := macro[1].partition(":")[2]) not in values:
            raise refuse("command's macro", macro[0], f"The config has {', '.join(values)}.")
        return str(values[key])

    def words_of(word: str) -> Iterator[str]:
        name = word[2:-1] if _WHOLE_WORD.fullmatch(word) else ""
        if name in _ARGUMENTS:
            return (each for item in values.items() for each in _ARGUMENTS[name](*item))
        return iter(others.get(name, [_INSIDE.sub(inside, word)]))

    return [each for word in command for each in words_of(word)]


def split_variables(words: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """The `NAME=value` words at the start, with or without `env`, and the rest."""
    rest = list(words[1:] if os.path.basename(words[0]) == "env" else words)
    variables = {}
    while len(rest) > 1 and re.match(r"[A-Za-z_]\w*=", rest[0]):
        name, _, value = rest.pop(0).partition("=")
        variables[name] = value
    return variables, rest


def python_arguments(words: Sequence[str]) -> list[str] | None:
    """What follows the interpreter, if the command runs a file or a module that a fork can."""
    if words[0].endswith(".py"):
        return list(words)
    if words[0] != sys.executable and not re.fullmatch(r"python3?", words[0]):
        return None
    arguments = list(words[2:] if words[1:2] == ["-u"] else words[1:])
    is_plain = arguments and (not arguments[0].startswith("-") or arguments[0] == "-m")
    return arguments if is_plain else None


def without_torchrun(command: Sequence[str]) -> tuple[list[str], int | None]:
    """The command that torchrun would run, and on how many workers if it says."""
    starts = [n for n, word in enumerate(command) if word in ("torchrun", "torch.distributed.run")]
    if not starts:
        return list(command), None
    from torch.distributed.run import get_args_parser

    options = get_args_parser().parse_args(command[starts[0] + 1 :])
    count = int(options.nproc_per_node) if str(options.nproc_per_node).isdigit() else None
    variables = [word for word in command[: starts[0]] if "=" in word]
    script = [*["-m"] * options.module, options.training_script, *options.training_script_args]
    return [*variables, "${interpreter}", *script], count

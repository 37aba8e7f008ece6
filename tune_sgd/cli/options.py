"""The options of `run` and `check`. They make a sweep file's content, or are laid over one."""

import argparse
import difflib
import re
from pathlib import Path
from typing import Any

from tune_sgd.errors import SettingsError

_RANGE = re.compile(
    r"(?:(.*?)=)?(uniform|loguniform|randint|choice|grid|normal)\((.*)\)", re.DOTALL
)
_NUMBER = re.compile(r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
_DISTRIBUTIONS = {
    "uniform": "uniform",
    "loguniform": "log_uniform_values",
    "randint": "int_uniform",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (FILE | -- SCRIPT --key='loguniform(1e-4, 0.1)' ...)"
    parser.epilog = (
        "A range is uniform(low, high), loguniform(low, high), randint(low, above), "
        "normal(mean, deviation), choice(a, b, ...) or grid(a, b, ...)."
    )
    add = parser.add_argument
    add("file", nargs="?", metavar="FILE", help="a Weights & Biases sweep file")
    add("--path", metavar="DIR", help="the sweep's folder. Default: results/<the file's stem>")
    add("--count", type=int, metavar="N", help="the trials, in all calls together")
    add("--budget", type=int, metavar="N", help="searches adaptively, for so many results in all")
    add("--metric", help="the value that ranks the trials")
    add("--mode", choices=["min", "max"], help="default: by the metric's name")
    add("--pattern", metavar="REGEX", help="finds the metric in printed lines, as 'loss: (\\S+)'")
    add("--method", choices=["random", "grid", "bayes"], help="default: random")
    add("--scheduler", choices=["asha"], help="stops poor trials early")
    add("--max-iterations", type=int, metavar="N", help="stops a trial after so many results")
    add("--num-workers", type=int, metavar="N", help="a trial's processes, as under torchrun")
    add("--use-gpu", action="store_true", default=None, help="gives each of them a GPU")
    add("--shared", action="append", metavar="DIR", help="a folder that all trials write")
    add("--force-resume", action="store_true", default=None, help="goes on after the code changed")


def sweep_of(args: argparse.Namespace) -> dict[str, Any]:
    from tune_sgd.sweeps import sweep_file

    if bool(args.file) == bool(args.script):
        raise SettingsError(
            "Give either a sweep file, or `--` and then a script with its arguments."
        )
    if args.file and args.file.endswith(".py"):
        raise SettingsError(f"Put `--` before {args.file}, and this command's options before that.")
    sweep = sweep_file.read(args.file) if args.file else _from_words(args.script)
    own = sweep_file.section(sweep.get("tune_sgd") or {}, "tune_sgd")
    names = ("path", "mode", "scheduler", "max_iterations", "num_workers", "use_gpu", "shared")
    own |= {k: v for k in (*names, "budget", "force_resume") if (v := getattr(args, k)) is not None}
    own.setdefault("path", f"results/{Path(args.file or sweep['program'].partition(':')[0]).stem}")
    metric = sweep_file.section(sweep.get("metric") or {}, "metric").get("name")
    # The file's goal and target hold for the file's metric alone.
    if args.metric and args.metric != metric:
        metric = args.metric
        sweep["metric"] = {"name": metric}
    if args.pattern:
        own["metrics"] = {**(own.get("metrics") or {}), metric: args.pattern}
    if args.count is not None:
        sweep["run_cap"] = args.count
        own.pop("num_samples", None)
    if args.method or args.budget:
        sweep["method"] = args.method or "bayes"
    program = str(sweep.get("program")).partition(":")[0]
    beside = Path(args.file or ".").parent
    if not Path(program).exists() and (beside / program).exists():
        own.setdefault("working_folder", str(beside))
    return sweep | {"tune_sgd": own}


def _from_words(words: list[str]) -> dict[str, Any]:
    """Each range becomes a parameter, and a macro in its place."""
    parameters: dict[str, Any] = {}
    command = []
    for before, word in zip(["", *words], words, strict=False):
        if not (found := _RANGE.fullmatch(word)):
            _refuse_misspelt_range(word)
            command.append(word)
            continue
        start, kind, inside = found.groups()
        key = (before if start is None else start).lstrip("-+")
        if (start is None and not before.startswith("-")) or key in parameters:
            raise SettingsError(f"{word} needs a key of its own, as in --lr='{kind}({inside})'.")
        parameters[key] = _parameter(word, kind, [each.strip() for each in inside.split(",")])
        command.append(word.removesuffix(f"{kind}({inside})") + "${value:" + key + "}")
    program = next((word for word in words if word.endswith(".py")), words[0])
    kinds = {found[2] for found in map(_RANGE.fullmatch, words) if found}
    if "grid" in kinds and kinds - {"grid", "choice"}:
        raise SettingsError(
            "grid(...) makes the whole sweep a grid. Use choice(...) beside ranges."
        )
    method = "grid" if "grid" in kinds or not kinds else "random"
    return {"program": program, "command": command, "parameters": parameters, "method": method}


def _refuse_misspelt_range(word: str) -> None:
    call = re.fullmatch(r"(?:[^=]*=)?(\w+)\([-+.,\de ]+\)", word)
    kinds = [*_DISTRIBUTIONS, "normal", "choice", "grid"]
    if call and (guess := difflib.get_close_matches(call[1].lower(), kinds, 1, 0.8)):
        raise SettingsError(f"{word} would be the same text in each trial. Write {guess[0]}(...).")


def _parameter(word: str, kind: str, items: list[str]) -> dict[str, Any]:
    values = [value_of(each) for each in items]
    if kind in ("choice", "grid") and "" not in items:
        return {"values": values}
    if len(values) != 2 or any(isinstance(each, str) for each in values):
        wanted = "values with commas between them" if kind in ("choice", "grid") else "two numbers"
        raise SettingsError(f"{word} cannot be used. Give {kind} {wanted}.")
    if kind == "normal":
        return {"distribution": kind, "mu": values[0], "sigma": values[1]}
    # As Tune's and Python's own, `randint` leaves out its upper end.
    highest = values[1] - (kind == "randint")
    return {"distribution": _DISTRIBUTIONS[kind], "min": values[0], "max": highest}


def value_of(text: str) -> Any:
    if _NUMBER.fullmatch(text):
        return int(text) if text.lstrip("-+").isdigit() else float(text)
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    return text[1:-1] if is_quoted else text

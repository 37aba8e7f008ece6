"""Have a sweep run one more config, before the others."""

import argparse
import contextlib
import json
from pathlib import Path
from typing import Any

from tune_sgd.cli.options import value_of
from tune_sgd.errors import SettingsError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="DIR", help="the sweep's folder")
    add(
        "values",
        nargs="+",
        metavar="KEY=VALUE",
        help="with no dashes, such as lr=0.01 or net.width=64",
    )
    add("--from", dest="start_from", metavar="TRIAL", help="takes its weights and its other values")


def main(args: argparse.Namespace) -> None:
    from tune_sgd.storage import commands
    from tune_sgd.storage.ledger import read_ledger

    folder = Path(args.folder).expanduser()
    known = commands.known_values(read_ledger(folder))
    paths = {".".join(map(str, path)): path for path in known}
    as_columns = {"/".join(map(str, path)): path for path in known}
    config: dict[str, Any] = {}
    for word in args.values:
        key, has_value, text = word.partition("=")
        if not has_value:
            raise SettingsError(f"{word!r} has no value. Write it as {word}=VALUE.")
        if (path := paths.get(key) or as_columns.get(key)) is None:
            raise commands.unknown_key(key, paths)
        group = config
        for name in path[:-1]:
            group = group.setdefault(name, {})
        if path[-1] in group:
            raise SettingsError(f"{key} is given twice. Add each config by a command of its own.")
        group[path[-1]] = _value(text, known[path])
    print(commands.add(folder, config, args.start_from))


def _value(text: str, seen: list[Any]) -> Any:
    """What trials have had tells whether "007" or "true" is text."""
    if seen and all(isinstance(each, str) for each in seen):
        return text
    words = {"true": True, "false": False, "none": None, "null": None}
    if text not in seen and text.lower() in words:
        return words[text.lower()]
    if text.startswith(("[", "(")):
        with contextlib.suppress(ValueError):
            items = json.loads(f"[{text[1:-1]}]")
            return tuple(items) if any(isinstance(each, tuple) for each in seen) else items
    return value_of(text)

"""Rewrites the manual's tables of settings from their declarations. Run it after a change."""

import ast
import dataclasses
import inspect
import itertools
import json
import re
from pathlib import Path

from tune_sgd.huggingface.settings import TransformersSettings
from tune_sgd.lightning.settings import LightningSettings
from tune_sgd.runners.function.settings import FunctionSettings
from tune_sgd.runners.operator.settings import OperatorSettings
from tune_sgd.script.settings import ScriptSettings
from tune_sgd.settings.declaration import declarations

GROUPS = {
    group.__name__: group
    for group in (
        *OperatorSettings.__mro__,
        *(FunctionSettings, LightningSettings, TransformersSettings, ScriptSettings),
    )
}
PAGES = [
    Path(__file__).with_name(f"{name}.rst")
    for name in ("settings", "loop", "lightning", "transformers", "scripts")
]
#: A comment that names the dataclasses, and the table after it.
TABLE = re.compile(r"^\.\. declared in: (.+)\n\n(?:\.\. csv-table::\n(?:\n?   .*\n)+)?", re.M)


def descriptions(group):
    """The docstring of each field that the dataclass itself declares."""
    body = ast.parse(inspect.getsource(group)).body[0].body
    return {
        field.target.id: " ".join(after.value.value.split())
        for field, after in itertools.pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    }


def default_of(group, name):
    declared = declarations(group)[name]
    if declared.required or declared.shown:
        return declared.shown or "required"
    value = next(field.default for field in dataclasses.fields(group) if field.name == name)
    if isinstance(value, bool | str):
        return f"``{json.dumps(value) if isinstance(value, str) else value}``"
    return "none" if value is None else f"{value:g}"


def table(match):
    rows = [("Setting", "Default", "Meaning")]
    for group in (GROUPS[name] for name in match[1].split(", ")):
        rows += [
            (f"``{n}``", default_of(group, n), text) for n, text in descriptions(group).items()
        ]
    lines = "".join(f"   {' | '.join(row)}\n" for row in rows)
    return (
        f".. declared in: {match[1]}\n\n.. csv-table::\n   :header-rows: 1\n   :delim: |\n\n{lines}"
    )


def with_fresh_tables(page):
    return TABLE.sub(table, page)


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(with_fresh_tables(path.read_text()))

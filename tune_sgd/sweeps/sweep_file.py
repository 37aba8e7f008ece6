"""Reading the YAML of a Weights & Biases sweep file, and naming the key of any mistake in it."""

import os
import re
from collections.abc import Collection, Hashable, Mapping
from pathlib import Path
from typing import Any

import yaml

from tune_sgd.errors import SettingsError, did_you_mean

_LARGEST_BYTES = 1 << 20
#: With anchors, a small file can stand for a vast tree.
_MOST_VALUES = 100_000


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        """YAML would keep the last of two equal keys without a word."""
        if not hasattr(node, "is_checked"):
            node.is_checked = True  # type: ignore[attr-defined]
            seen = set()
            for key, _ in node.value:
                if isinstance(key, yaml.ScalarNode) and key.value in seen and key.value != "<<":
                    problem = f"the key {key.value!r} is there twice"
                    raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
                seen.add(str(key.value))
        return super().construct_mapping(node, deep)


# YAML 1.1 reads 1e-4 as text, and 2024-01-01 as a date.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"),
    [*"-+.0123456789"],
)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def read(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(_LARGEST_BYTES + 1)
        if len(content) > _LARGEST_BYTES:
            raise SettingsError(f"{path} is larger than 1 MiB, so it is no sweep file.")
        sweep = yaml.load(content, _Loader)
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}.") from None
    except yaml.reader.ReaderError:
        raise SettingsError(f"{path} is not text in UTF-8. Save it with that encoding.") from None
    except (yaml.YAMLError, RecursionError) as error:
        fault = " ".join(str(error).replace('in "<byte string>", ', "at ").split())
        raise SettingsError(f"{path} is no valid YAML: {fault}") from None
    _refuse_vast(sweep, path)
    return section(sweep, str(path))


def section(value: Any, name: str, known: Collection[str] | None = None) -> dict[str, Any]:
    """`value` as a dict that has only `known` keys. `name` is its place in the file."""
    if not isinstance(value, Mapping):
        raise SettingsError(f"{name} must have keys and values, but is {value!r}.")
    for key in (key for key in value if known is not None and key not in known):
        fix = did_you_mean(key, known or ()).lstrip() or f"It takes {', '.join(known or ())}."
        raise SettingsError(f"{name} has the unknown key {key!r}. {fix}")
    return dict(value)


def number(values: Mapping[str, Any], key: str, name: str, default: float | None = None) -> Any:
    """`values[key]`, which may have been written in quotes."""
    value = values.get(key, default)
    if isinstance(value, str):
        value = yaml.load(value, _Loader) if re.fullmatch(r"[-+.\de]+", value, re.I) else value
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e300:
        found = f"is {value!r}" if key in values else "is missing"
        raise SettingsError(f"{name}.{key} {found}. Give a number.")
    return value


def _refuse_vast(sweep: Any, path: object) -> None:
    todo = [sweep]
    for _ in range(_MOST_VALUES):
        if not todo:
            return
        value = todo.pop()
        if isinstance(value, dict | list):
            todo += value.values() if isinstance(value, dict) else value
    raise SettingsError(f"{path} has more than {_MOST_VALUES:,} values, counting its anchors.")

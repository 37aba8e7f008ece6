"""A name for a bound trainable: the same in every process, and another for other settings.

Tune registers a class under its name, so two of one name would overwrite each other, and
`Tuner.restore` asks for the name that the sweep began with.
"""

import functools
import types
import zlib
from typing import Any

from tune_sgd.settings.declaration import declarations
from tune_sgd.settings.groups import PoolSettings
from tune_sgd.settings.sources import SettingsSource
from tune_sgd.trial.checksums import checksum
from tune_sgd.utils.inspection import captured

# A restored sweep may well run on other hardware.
_IGNORED = {*declarations(PoolSettings), "coordinator_cpus", "max_workers", "placement_strategy"}


def name_for(base: str, source: SettingsSource) -> str:
    values = {name: value for name, value in source.values.items() if name not in _IGNORED}
    return f"{base}_{zlib.crc32(repr(_outline(values, depth=3)).encode()) % 16**6:06x}"


def checksums_for(source: SettingsSource) -> dict[str, str]:
    """By setting. Unlike the name, these also change with a function's body."""
    given = {name: value for name, value in source.values.items() if value is not None}
    return {name: checksum(value) for name, value in given.items() if name not in _IGNORED}


def _outline(value: Any, depth: int) -> Any:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if depth and isinstance(value, dict):
        return sorted((str(key), repr(_outline(item, depth - 1))) for key, item in value.items())
    if depth and isinstance(value, list | tuple):
        return [_outline(item, depth - 1) for item in value[:20]]
    if isinstance(value, functools.partial):
        return _outline([value.func, *value.args, value.keywords], depth)
    name = getattr(value, "__qualname__", type(value).__qualname__)
    if not depth or not isinstance(value, types.FunctionType):
        return name
    # A named function's body is left out, so that a sweep can be restored after a fix.
    code = value.__code__
    body = (code.co_names, code.co_consts) if name.endswith("<lambda>") else ()
    return (
        name,
        _outline([*body, value.__defaults__], 2),
        _outline([*captured(value).values()], depth),
    )

"""Declaring a setting: a dataclass field with its type, default and check, and a docstring.

Editors show that docstring, and docs/settings_tables.py copies it into the manual.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Concatenate, ParamSpec, TypeVar

from tune_sgd.settings.checks import Check, plain_scalar

_P = ParamSpec("_P")
_T = TypeVar("_T")


@dataclasses.dataclass(frozen=True)
class Declaration:
    """What is known about a setting, apart from its type, default and docstring."""

    check: Check
    #: The default as the manual gives it, where the value alone would not explain it.
    shown: str | None = None
    required: bool = False
    #: Whether the value is the user's code, which is pickled on its way to the replicas.
    code: bool = False
    #: The name of another setting. If that is given, this code is pickled apart from the other
    #: code, so that a replica which does not call it need not unpickle what it captures.
    apart_with: str | None = None
    #: The setting that this one is another name for.
    alias_of: str | None = None
    #: Whether a trial's config may hold it at the top level. No new setting may be flat.
    flat: bool = True

    def checked(self, name: str, value: Any) -> Any:
        """The plain form of a value. None always stands for the default."""
        return None if value is None else self.check(name, plain_scalar(value))


def setting(default: Any, check: Check, **options: Any) -> Any:
    """A dataclass field that is a setting. `options` are further fields of `Declaration`."""
    metadata = {"setting": Declaration(check, **options)}
    if default == {}:
        return dataclasses.field(default_factory=dict, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata)


def borrowed(group: type[Any], name: str) -> Any:
    """A copy of the field `name` of `group`, for a group that takes only that one setting."""
    field = group.__dataclass_fields__[name]
    return dataclasses.field(default=field.default, metadata=field.metadata)


def declarations(group: type[Any]) -> Mapping[str, Declaration]:
    """The settings of `group`, which is a dataclass, by name."""
    return {f.name: f.metadata["setting"] for f in dataclasses.fields(group) if f.metadata}


def function_taking(group: Callable[_P, Any]) -> Callable[[Callable[..., _T]], Callable[_P, _T]]:
    """Shows editors, type checkers and `help` the fields of `group` in place of `**settings`."""
    return functools.partial(_with_signature, group, 0)


def method_taking(
    group: Callable[_P, Any],
) -> Callable[[Callable[..., _T]], Callable[Concatenate[Any, _P], _T]]:
    """As `function_taking`, for a method."""
    return functools.partial(_with_signature, group, 1)


def _with_signature(group: Callable[..., Any], kept: int, function: Any) -> Any:
    own = inspect.signature(function)
    parameters = [*[*own.parameters.values()][:kept], *inspect.signature(group).parameters.values()]
    function.__signature__ = own.replace(parameters=parameters)
    return function

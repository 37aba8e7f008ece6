"""Reading functions and modules: what they hold, and whose they are."""

import contextlib
import sys
import sysconfig
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any

_ENVIRONMENT = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def is_installed(module: str) -> bool:
    """Whether the module is Python's, this package's, or was installed into an environment."""
    package = module.partition(".")[0]
    if package == "tune_sgd" or package in sys.stdlib_module_names:
        return True
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return file.startswith(_ENVIRONMENT) or "-packages" in file


def inner_codes(code: CodeType) -> list[CodeType]:
    """The functions, classes and comprehensions that are defined directly in `code`."""
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """`code`, and then all that is defined in it at any depth."""
    yield code
    for inner in inner_codes(code):
        yield from codes_in(inner)


def cells_of(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))


def captured(function: FunctionType) -> dict[str, Any]:
    """The variables of enclosing functions that it uses, except those that have no value yet."""
    values = {}
    for name, cell in cells_of(function).items():
        with contextlib.suppress(ValueError):
            values[name] = cell.cell_contents
    return values

"""Stepping into a framework's methods, one object at a time, so that subclasses keep working."""

import functools
import importlib.metadata
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from typing import Any

from tune_sgd.errors import SettingsError


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Makes `owner.name(...)` call `around(original, ...)`."""
    original = getattr(owner, name)
    setattr(owner, name, functools.update_wrapper(functools.partial(around, original), original))


@contextmanager
def wrapped(instance: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """As `wrap`, for the block alone, and for a method of the instance's class."""
    wrap(instance, name, around)
    try:
        yield
    finally:
        delattr(instance, name)


def when_imported(name: str, action: Callable[[Any], None]) -> None:
    """Calls `action` with the module: now if it has been imported, and otherwise once it is."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _ImportWatcher(name, action))


class _ImportWatcher:
    def __init__(self, name: str, action: Callable[[Any], None]) -> None:
        self._name = name
        self._action = action

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (each.find_spec(name, path, target) for each in later)), None)
        if spec is not None:
            after(spec.loader, "exec_module", lambda: self._action(sys.modules[name]))
        return spec


def before(owner: Any, name: str, action: Callable[[], object]) -> None:
    def around(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        action()
        return original(*args, **kwargs)

    wrap(owner, name, around)


def after(owner: Any, name: str, action: Callable[[], object]) -> None:
    def around(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        action()
        return result

    wrap(owner, name, around)


def skip_once(owner: Any, name: str, result: Any = None) -> None:
    """The next call of `owner.name` does nothing, and returns `result`."""
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: setattr(owner, name, original) or result)  # type: ignore[func-returns-value]


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def require_names(owner: Any, paths: Iterable[str], package: str, tested: str) -> None:
    """Raises if a private name is gone, since a trial without it would be silently inexact."""
    missing = []
    for path in paths:
        try:
            functools.reduce(getattr, path.split("."), owner)
        except AttributeError:
            missing.append(path)
    if missing:
        raise SettingsError(
            f"{package} {importlib.metadata.version(package)} differs from what tune_sgd expects: "
            f"its {type(owner).__name__} has no {', '.join(missing)}. Upgrade tune_sgd, or "
            f"install {package} {tested}."
        )

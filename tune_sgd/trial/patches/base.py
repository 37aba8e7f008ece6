"""Wrapping one of Tune's methods in a workaround.

A workaround is installed when a trainable of this package is first run, and acts on such trials
alone. If Ray has changed under it, it warns and Tune goes on as it would without it.
"""

import functools
import pkgutil
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ray.tune.experiment import Trial

from tune_sgd.errors import warn

#: A generator that runs up to its `yield` before Tune's method, and the rest after it. It
#: yields True to skip the method.
Around = Iterator[bool | None]
_Around = Callable[..., Around]
RAY_CHANGED = (AttributeError, ImportError, KeyError, TypeError)
CONTROLLER = "ray.tune.execution.tune_controller.TuneController"
PBT = "ray.tune.schedulers.PopulationBasedTraining"
TRIAL = "ray.tune.experiment.trial.Trial"


class Workaround(NamedTuple):
    owner: str
    method: str
    #: What happens without it.
    fault: str
    around: _Around


WORKAROUNDS: dict[str, Workaround] = {}
#: The names of those that act. One that fails is taken out.
ENABLED: set[str] = set()
_installed: set[str] = set()


def install_registered() -> None:
    for name in WORKAROUNDS.keys() - _installed:
        _installed.add(name)
        try:
            _wrap(name, WORKAROUNDS[name])
        except RAY_CHANGED as error:
            warn_changed(WORKAROUNDS[name].fault, error)


def is_ours(trial: Trial) -> bool:
    return hasattr(trial.get_trainable_cls(), "_settings_class")


def _wrap(name: str, workaround: Workaround) -> None:
    owner = pkgutil.resolve_name(workaround.owner)
    original = getattr(owner, workaround.method)

    def advance(steps: Callable[[], Iterator[bool | None]]) -> bool | None:
        try:
            return next(steps(), None)
        except RAY_CHANGED as error:
            ENABLED.discard(name)
            warn_changed(workaround.fault, error)
            return None

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if name not in ENABLED:
            return original(*args, **kwargs)
        steps = functools.cache(lambda: workaround.around(*args, **kwargs))
        if advance(steps):
            return None
        try:
            return original(*args, **kwargs)
        finally:
            if name in ENABLED:
                advance(steps)

    setattr(owner, workaround.method, wrapped)


def warn_changed(fault: str, error: Exception) -> None:
    warn(
        f"This version of Ray differs from what tune_sgd expects ({error!r}), so it may be that "
        f"{fault}. Upgrade tune_sgd, or install Ray 2.61."
    )


def workaround(owner: str, method: str) -> Callable[[_Around], _Around]:
    """Registers one. Its module's docstring is "Without this, <what goes wrong>."."""

    def register(around: _Around) -> _Around:
        about = sys.modules[around.__module__].__doc__ or "a fault of Tune's is back."
        fault = about.removeprefix("Without this, ").removesuffix(".")
        WORKAROUNDS[around.__name__] = Workaround(owner, method, fault, around)
        ENABLED.add(around.__name__)
        return around

    return register

"""Wrapping one of Tune's methods in a workaround.

A workaround is installed when a trainable of this package is first run. It does not start for a
call that is about another trainable, so other runs in the process go as they would without this
package. If Ray has changed under it, it warns and Tune goes on without it.
"""

import functools
import pkgutil
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ray.tune import TuneError
from ray.tune.experiment import Trial

from tune_sgd.errors import RAY_CHANGED, warn_changed


class Returning(NamedTuple):
    value: Any


#: A generator that runs up to its `yield` before Tune's method, and the rest after it. It
#: yields True to skip the method, or a `Returning` to answer in its place.
Around = Iterator[bool | Returning | None]
_Around = Callable[..., Around]
CONTROLLER = "ray.tune.execution.tune_controller.TuneController"
PBT = "ray.tune.schedulers.PopulationBasedTraining"
TRIAL = "ray.tune.experiment.trial.Trial"

_owners: weakref.WeakKeyDictionary[Trial, bool] = weakref.WeakKeyDictionary()


def is_our_class(trainable: Any) -> bool:
    return hasattr(trainable, "_settings_class")


def is_ours(trial: Trial) -> bool:
    # Remembered, since Tune fetches the class from Ray and unpickles it each time it is asked.
    if trial not in _owners:
        try:
            _owners[trial] = is_our_class(trial.get_trainable_cls())
        except TuneError:  # Not registered, which Tune will say by itself.
            return False
    return _owners[trial]


def is_our_call(*args: Any, **kwargs: Any) -> bool:
    """Goes by the trial among a method's arguments, or else by the controller's first trial."""
    values = [*args, *kwargs.values()]
    trials = [value for value in values if isinstance(value, Trial)]
    for value in values:
        if not trials and hasattr(value, "get_trials"):
            trials = value.get_trials()
    return bool(trials) and is_ours(trials[0])


class Workaround(NamedTuple):
    owner: str
    method: str
    #: What happens without it.
    fault: str
    around: _Around
    #: Takes the method's arguments, and says whether the call is about this package's trainables.
    applies: Callable[..., bool] = is_our_call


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


def _wrap(name: str, workaround: Workaround) -> None:
    owner = pkgutil.resolve_name(workaround.owner)
    original = getattr(owner, workaround.method)

    def guarded(action: Callable[[], Any]) -> Any:
        if name not in ENABLED:
            return None
        try:
            return action()
        except RAY_CHANGED as error:
            ENABLED.discard(name)
            warn_changed(workaround.fault, error)
            return None

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if not guarded(lambda: workaround.applies(*args, **kwargs)):
            return original(*args, **kwargs)
        steps = functools.cache(lambda: workaround.around(*args, **kwargs))
        if answer := guarded(lambda: next(steps(), None)):
            return answer.value if isinstance(answer, Returning) else None
        try:
            return original(*args, **kwargs)
        finally:
            guarded(lambda: next(steps(), None))

    setattr(owner, workaround.method, wrapped)


def workaround(
    owner: str, method: str, applies: Callable[..., bool] = is_our_call
) -> Callable[[_Around], _Around]:
    """Registers one. Its module's docstring is "Without this, <what goes wrong>."."""

    def register(around: _Around) -> _Around:
        about = sys.modules[around.__module__].__doc__ or "a fault of Tune's is back."
        fault = about.removeprefix("Without this, ").removesuffix(".")
        WORKAROUNDS[around.__name__] = Workaround(owner, method, fault, around, applies)
        ENABLED.add(around.__name__)
        return around

    return register

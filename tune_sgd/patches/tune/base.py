"""Wrapping one of Tune's methods in a workaround.

A workaround is installed when a run of this package's trials first needs it, and then stays. It
does not start for a call that is about another trainable, so other runs in the process go as they
would without this package. If it fails, it warns and Tune goes on without it.
"""

import functools
import pkgutil
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from ray.tune import TuneError
from ray.tune.experiment import Trial

from tune_sgd.errors import warn
from tune_sgd.patches.changes import RAY_CHANGED, explain, warning_if_changed

if TYPE_CHECKING:
    from ray.tune.execution.tune_controller import TuneController as Controller
else:
    Controller = Any

CONTROLLER = "ray.tune.execution.tune_controller.TuneController"
PBT = "ray.tune.schedulers.PopulationBasedTraining"
TRIAL = "ray.tune.experiment.trial.Trial"


class Returning(NamedTuple):
    """What a workaround yields to answer in place of Tune's method."""

    value: Any


#: A generator that runs up to its `yield` before Tune's method, and the rest after it. It
#: yields True to skip the method, or a `Returning`.
Around = Iterator[bool | Returning | None]
_Around = Callable[..., Around]


class Workaround(NamedTuple):
    """A method of Tune's, and the generator to run around it."""

    owner: str
    method: str
    #: Its docstring begins "Without this, <what goes wrong>.", which a warning quotes.
    around: _Around
    #: Whether a run needs it. None for one that is installed by name, before any run.
    needed: Callable[[Controller], bool] | None
    #: Takes the method's arguments, and says whether the call is about this package's trainables.
    applies: Callable[..., bool]


WORKAROUNDS: dict[str, Workaround] = {}
#: The names of the workarounds that are in place, in the order in which they were installed.
installed: list[str] = []
_failed: set[str] = set()
_preparations: list[Callable[[Controller], None]] = []
_trainables: weakref.WeakKeyDictionary[Trial, type] = weakref.WeakKeyDictionary()


def is_our_class(trainable: Any) -> bool:
    return hasattr(trainable, "_settings_class")


def trainable_of(trial: Trial) -> type | None:
    # Remembered, since Tune fetches the class from Ray and unpickles it each time it is asked.
    if trial not in _trainables:
        try:
            _trainables[trial] = trial.get_trainable_cls()
        except TuneError:  # Not registered, which Tune will say by itself.
            return None
    return _trainables[trial]


def is_ours(trial: Trial) -> bool:
    return is_our_class(trainable_of(trial))


def is_our_call(*args: Any, **kwargs: Any) -> bool:
    """Goes by the trial among a method's arguments, or else by the controller's first trial."""
    values = [*args, *kwargs.values()]
    trials = [value for value in values if isinstance(value, Trial)]
    for value in values:
        if not trials and hasattr(value, "get_trials"):
            trials = value.get_trials()
    return bool(trials) and is_ours(trials[0])


def workaround(
    owner: str,
    method: str,
    needed: Callable[[Controller], bool] | None = None,
    applies: Callable[..., bool] = is_our_call,
) -> Callable[[_Around], _Around]:
    """Registers a `Workaround` under its function's name."""

    def register(around: _Around) -> _Around:
        WORKAROUNDS[around.__name__] = Workaround(owner, method, around, needed, applies)
        return around

    return register


def preparation(function: Callable[[Controller], None]) -> Callable[[Controller], None]:
    """Registers a workaround that wraps nothing, and only changes one run's own objects."""
    _preparations.append(function)
    return function


def prepare(controller: Controller) -> None:
    """Installs what this run needs. It is called once, when the run has its first trial."""
    for function in _preparations:
        with warning_if_changed(_fault_of(function)):
            function(controller)
    for name, each in WORKAROUNDS.items():
        with warning_if_changed(_fault_of(each.around)):
            if name not in installed and each.needed and each.needed(controller):
                install(name)


def install(*names: str) -> None:
    for name in names:
        # One that is not registered has had a warning for its module.
        if name in WORKAROUNDS and name not in installed:
            _guarded(name, functools.partial(_wrap, name))


def _wrap(name: str) -> None:
    owner_name, method, around, _, applies = WORKAROUNDS[name]
    owner = pkgutil.resolve_name(owner_name)
    original = getattr(owner, method)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if not _guarded(name, lambda: applies(*args, **kwargs)):
            return original(*args, **kwargs)
        steps = functools.cache(lambda: around(*args, **kwargs))
        if answer := _guarded(name, lambda: next(steps(), None)):
            return answer.value if isinstance(answer, Returning) else None
        try:
            return original(*args, **kwargs)
        finally:
            _guarded(name, lambda: next(steps(), None))

    setattr(owner, method, wrapped)
    installed.append(name)


def _guarded(name: str, action: Callable[[], Any]) -> Any:
    """The action's result. None if the workaround fails, now or earlier."""
    try:
        return None if name in _failed else action()
    except RAY_CHANGED as error:
        _failed.add(name)
        warn(explain(error, f"it may be that {_fault_of(WORKAROUNDS[name].around)}"))
        return None


def _fault_of(function: Callable[..., Any]) -> str:
    about = function.__doc__ or "a fault of Tune's is back."
    return about.partition("\n")[0].removeprefix("Without this, ").removesuffix(".")

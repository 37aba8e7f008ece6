"""What happens when a private name of Ray's is not as expected: a warning, or a clear error."""

import contextlib
import sys
import traceback
from collections.abc import Iterator

from tune_sgd.errors import TuneSGDError, warn

#: What using one of Ray's private names raises, once Ray has moved or changed it.
RAY_CHANGED = (AttributeError, ImportError, KeyError, TypeError)
_TESTED_RAY = "2.61"


@contextlib.contextmanager
def warning_if_changed(fault: str) -> Iterator[None]:
    """Skips the rest of the block, with a warning that `fault` may now happen."""
    try:
        yield
    except RAY_CHANGED as error:
        warn(explain(error, f"it may be that {fault}"))


@contextlib.contextmanager
def refusing_if_changed(consequence: str) -> Iterator[None]:
    """For a block without which a result would be wrong, so that a warning would not do."""
    try:
        yield
    except RAY_CHANGED as error:
        raise TuneSGDError(explain(error, consequence)) from error


def explain(error: Exception, consequence: str) -> str:
    """Blames Ray only if it is another version than the one that this package is tested with."""
    if not sys.modules["ray"].__version__.startswith(f"{_TESTED_RAY}."):
        return (
            f"This version of Ray differs from what tune_sgd expects ({error!r}), so "
            f"{consequence}. Upgrade tune_sgd, or install Ray {_TESTED_RAY}."
        )
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"One of tune_sgd's workarounds failed ({error!r} at {frame.filename}:{frame.lineno}), so "
        f"{consequence}. Unless that line is yours, please report this."
    )


def replace(target: object, **attributes: object) -> None:
    """Sets attributes that must exist, since setting one that Ray has renamed would do nothing."""
    for name, value in attributes.items():
        getattr(target, name)
        setattr(target, name, value)

"""Without this, a second Ctrl-C leaves a sweep's workers running."""

import contextlib
import contextvars
import signal
from collections.abc import Iterator
from typing import Any

from tune_sgd.errors import RAY_CHANGED, warn_changed
from tune_sgd.patches.tune.base import CONTROLLER, Around, workaround

#: The controllers that have run inside the current `ending_cleanly`.
_controllers: contextvars.ContextVar[set[Any]] = contextvars.ContextVar("controllers")
_TUNES_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGUSR1") if hasattr(signal, name)]


@contextlib.contextmanager
def ending_cleanly() -> Iterator[None]:
    """Around a Tune run, which keeps its signal handlers, and after an interrupt its actors."""
    handlers = {number: signal.getsignal(number) for number in _TUNES_SIGNALS}
    token = _controllers.set(set())
    try:
        yield
    except BaseException:
        try:
            for controller in _controllers.get():
                controller._actor_manager.cleanup()
        except RAY_CHANGED as error:
            warn_changed("workers run on until this process ends", error)
        raise
    finally:
        _controllers.reset(token)
        for number, handler in handlers.items():
            # Outside the main thread Tune has changed none, and none may be set.
            if handler is not None and signal.getsignal(number) is not handler:
                signal.signal(number, handler)


@workaround(CONTROLLER, "_maybe_add_actors")
def note_controller(controller: Any) -> Around:
    _controllers.get(set()).add(controller)
    yield None

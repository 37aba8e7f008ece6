"""Leaving the process as it was after a Tune run, also after a second Ctrl-C."""

import contextlib
import contextvars
import signal
from collections.abc import Iterator

from tune_sgd.patches.changes import warning_if_changed
from tune_sgd.patches.tune.base import Controller, preparation

#: The controllers that have run inside the current `ending_cleanly`.
_controllers: contextvars.ContextVar[set[Controller]] = contextvars.ContextVar("controllers")
_TUNES_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGUSR1") if hasattr(signal, name)]


@contextlib.contextmanager
def ending_cleanly() -> Iterator[None]:
    """Puts back the signal handlers that Tune keeps, and after an interrupt ends its actors."""
    handlers = {number: signal.getsignal(number) for number in _TUNES_SIGNALS}
    token = _controllers.set(set())
    try:
        yield
    except BaseException:
        with warning_if_changed("workers run on until this process ends"):
            for controller in _controllers.get():
                controller._actor_manager.cleanup()
        raise
    finally:
        _controllers.reset(token)
        for number, handler in handlers.items():
            # Outside the main thread Tune has changed none, and none may be set.
            if handler is not None and signal.getsignal(number) is not handler:
                signal.signal(number, handler)


@preparation
def note_controller(controller: Controller) -> None:
    """Without this, a second Ctrl-C leaves a sweep's workers running."""
    _controllers.get(set()).add(controller)

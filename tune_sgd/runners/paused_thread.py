"""`PausedThread`: runs a training loop that others own, one result at a time."""

import queue
import threading
from collections.abc import Callable

import torch


class Stop(BaseException):
    """Unwinds a loop that will not go on."""


class PausedThread:
    """The loop calls `pause` at each result. It and its caller never run at the same time."""

    def __init__(self, loop: Callable[[], object], device: torch.device) -> None:
        self._thread = threading.Thread(target=self._run, args=(loop, device), daemon=True)
        self.is_stopping = False
        #: To the loop: whether to go on. From it: whether it has ended, or its error.
        self._go_on: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._ended: queue.SimpleQueue[bool | BaseException] = queue.SimpleQueue()

    @property
    def ident(self) -> int | None:
        return self._thread.ident

    def advance(self) -> bool:
        """Runs the loop up to its next pause. Returns whether it has ended instead."""
        if self._thread.ident is None:
            self._thread.start()
        else:
            self._go_on.put(True)
        if isinstance(ended := self._ended.get(), BaseException):
            raise ended
        return ended

    def pause(self) -> None:
        self.check()
        self._ended.put(False)
        if not self._go_on.get():
            raise Stop

    def check(self) -> None:
        """Goes on unwinding a loop that was stopped, but caught that with a bare `except`."""
        if self.is_stopping:
            raise Stop

    def stop(self) -> None:
        """Unwinds the loop, so that its `finally` blocks run, and waits for that."""
        self.is_stopping = True
        if self._thread.ident is not None:
            self._go_on.put(False)
            self._thread.join()

    def _run(self, loop: Callable[[], object], device: torch.device) -> None:
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            loop()
            self._ended.put(True)
        except Stop:
            pass
        except BaseException as error:
            self._ended.put(error)

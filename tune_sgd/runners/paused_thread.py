"""`PausedThread`: runs a training loop that others own, one result at a time."""

import contextvars
import functools
import queue
import threading
import weakref
from collections.abc import Callable

import torch

from tune_sgd.training.switches import Switches
from tune_sgd.utils import rehearsal

_Jobs = queue.SimpleQueue[Callable[[], None] | None]


class Stop(BaseException):
    """Unwinds a loop that will not go on."""


class JobThread:
    """The thread for a runner's loops, which ends once the runner is gone.

    One thread serves all trials: glibc gives each new one its own arena, and keeps memory in it.
    """

    def __init__(self) -> None:
        self.jobs: _Jobs = queue.SimpleQueue()
        thread = threading.Thread(target=_serve, args=(self.jobs,), daemon=True)
        thread.start()
        self.ident = thread.ident
        weakref.finalize(self, self.jobs.put, None)


class PausedThread:
    """The loop calls `pause` at each result. It and its caller never run at the same time."""

    def __init__(self, loop: Callable[[], object], device: torch.device, thread: JobThread) -> None:
        self._loop = loop
        self._device = device
        self._jobs = thread.jobs
        self.has_ended = False
        self._has_started = False
        self._is_stopping = False
        #: The loop is told whether to go on. It answers whether it has ended, or with its error.
        self._go_on: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._ended: queue.SimpleQueue[bool | BaseException] = queue.SimpleQueue()

    def advance(self) -> None:
        """Runs the loop up to its next pause, or to its end."""
        if self.has_ended:
            return
        if self._has_started:
            self._go_on.put(True)
        else:
            self._has_started = True
            # The options of torch.compile are context variables, which a thread does not inherit.
            self._jobs.put(functools.partial(contextvars.copy_context().run, self._run))
        if isinstance(ended := self._ended.get(), BaseException):
            raise ended
        self.has_ended = ended

    def pause(self) -> None:
        self.check()
        self._ended.put(False)
        if not self._go_on.get():
            raise Stop

    def check(self) -> None:
        """Goes on unwinding a loop that was stopped, but caught that with a bare `except`."""
        if self._is_stopping:
            raise Stop

    def stop(self) -> None:
        """Unwinds the loop, so that its `finally` blocks run, and waits for that."""
        self._is_stopping = True
        self._go_on.put(False)
        self._jobs.put((is_free := threading.Event()).set)
        is_free.wait()

    def _run(self) -> None:
        # Some of torch's switches are the thread's own, so the replica cannot put those back.
        switches = Switches()
        try:
            try:
                if self._device.type == "cuda":
                    torch.cuda.set_device(self._device)
                with rehearsal.in_thread():
                    self._loop()
            finally:
                switches.restore()
            self._ended.put(True)
        except Stop:
            pass
        except BaseException as error:
            self._ended.put(error)


def _serve(jobs: _Jobs) -> None:
    while job := jobs.get():
        job()
        del job  # It holds the whole run.

"""One `fit()`, in a thread that waits at each result.

Calling `fit(duration=...)` again and again would move the end that schedules count towards.
"""

from __future__ import annotations

import queue
import threading
from typing import Any

import torch

from tune_sgd.mosaic.quiet_import import composer

Event = composer.Event


class _Stop(BaseException):
    """Unwinds a `fit()` that will not go on."""


class Gate(composer.Callback):
    """Must be the last callback, so that the others have logged and saved before it waits."""

    def __init__(self, report_interval: str) -> None:
        self._every, self._in_batches = int(report_interval[:-2]), report_interval.endswith("ba")
        self._due = False
        self._thread: threading.Thread | None = None
        #: To the fit: whether to go on. From it: whether it has ended, or its error.
        self._orders: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._news: queue.SimpleQueue[bool | BaseException] = queue.SimpleQueue()

    def advance(self, trainer: Any, device: torch.device) -> bool:
        """Trains up to the next result. Returns whether that is the last."""
        if self._thread is None:
            self._thread = threading.Thread(target=self._fit, args=(trainer, device), daemon=True)
            self._thread.start()
        else:
            self._orders.put(True)
        news = self._news.get()
        if isinstance(news, BaseException):
            raise news
        return news

    def stop(self) -> None:
        if self._thread is not None:
            self._orders.put(False)
            self._thread.join()

    def run_event(self, event: Any, state: Any, logger: Any) -> None:
        # Only these two events come after the evaluation that belongs to a batch or an epoch.
        if event == Event.BATCH_CHECKPOINT and self._in_batches:
            self._due = int(state.timestamp.batch) % self._every == 0
            if state.dataloader_len == state.timestamp.batch_in_epoch:
                return
        elif event == Event.EPOCH_CHECKPOINT and not self._in_batches:
            self._due = int(state.timestamp.epoch) % self._every == 0
        elif event != Event.EPOCH_CHECKPOINT:
            return
        # The last result waits for the end, since a last evaluation may follow FIT_END.
        if self._due and state.timestamp < state.max_duration:
            self._due = False
            self._news.put(False)
            if not self._orders.get():
                raise _Stop

    def _fit(self, trainer: Any, device: torch.device) -> None:
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            trainer.fit()
            self._news.put(True)
        except _Stop:
            pass
        except BaseException as error:
            self._news.put(error)

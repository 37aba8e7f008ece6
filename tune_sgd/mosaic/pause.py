"""Pausing Composer's one `fit()` at each result.

Calling `fit(duration=...)` again and again would move the end that schedules count towards.
"""

from collections.abc import Callable
from typing import Any

from tune_sgd.mosaic.quiet_import import composer

Event = composer.Event


class PauseCallback(composer.Callback):
    """Must be the last callback, so that the others have logged and saved before it pauses."""

    def __init__(self, report_interval: str, pause: Callable[[], None]) -> None:
        self._every = int(report_interval[:-2])
        self._in_batches = report_interval.endswith("ba")
        self._pause = pause
        self._due = False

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
            self._pause()

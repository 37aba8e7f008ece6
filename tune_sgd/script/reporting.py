"""`report`, and how a script's process hands over its metrics and waits for the scheduler."""

import os
import sys
import time
from collections.abc import Collection, Mapping
from typing import Any

from tune_sgd.errors import SettingsError
from tune_sgd.script import messages

_SIGN_OF_LIFE_S = 1.0


def report(metrics: Mapping[str, Any] | None = None, /, **more: Any) -> None:
    """In a script that is swept, records numbers for the next result. Elsewhere it does nothing.

    Example:
        >>> import tune_sgd
        >>> tune_sgd.report(val_loss=0.3)
    """
    values = {**(metrics or {}), **more}
    if messages.TRIAL_VARIABLE not in os.environ:
        return
    if odd := [key for key in values if not messages.numbers_in({key: values[key]})]:
        if missing := [key for key in odd if values[key] is not None]:
            raise SettingsError(f"tune_sgd.report takes single numbers, but {missing} is none.")
        values |= dict.fromkeys(odd, float("nan"))
    if current is not None:
        current.add("report", values)
    else:  # In a process that the script has started.
        sys.stdout.flush()
        messages.send(1, source="report", values=messages.numbers_in(values))


class Reporter:
    """`output` is the pipe to the replica. A byte on `answers` lets the script go on."""

    def __init__(self, output: int, answers: int, awaited: Collection[str], is_first: bool) -> None:
        """`awaited` are the sweep's metrics. Without any, each value ends an iteration."""
        self._output = output
        self._answers = answers
        self._awaited = set(awaited)
        self._is_first = is_first
        self._process = os.getpid()
        self._steps = 0
        self._next_sign = 0.0
        #: Whether a result is complete but for what the script does before its next update.
        self._is_due = False

    def send(self, **message: Any) -> None:
        messages.send(self._output, **message)

    def add(self, source: str, values: Mapping[Any, Any]) -> None:
        if self._is_first and (numbers := messages.numbers_in(values)):
            self.before_values(numbers)
            self.send(source=source, values=numbers)
            self.after_values(numbers)

    def before_values(self, keys: Collection[str]) -> None:
        if self._is_due and self._ends_iteration(keys):
            self._wait()

    def after_values(self, keys: Collection[str]) -> None:
        """A script that trains first gets to log the rest of its epoch, and to save its model."""
        if self._ends_iteration(keys):
            self._is_due = True
            self.send(steps=self._steps)
            if not self._steps:
                self._wait()

    def before_update(self, *_: Any) -> None:
        if self._is_due:
            self._wait()
        self._steps += 1
        if (now := time.monotonic()) > self._next_sign:
            self._next_sign = now + _SIGN_OF_LIFE_S
            self.send(is_alive=True)

    def _ends_iteration(self, keys: Collection[str]) -> bool:
        is_own = self._is_first and os.getpid() == self._process
        return is_own and bool(self._awaited.intersection(keys) if self._awaited else keys)

    def _wait(self) -> None:
        self._is_due = False
        self.send(waits=True)
        if not os.read(self._answers, 1):
            self._is_first = False
            raise SystemExit(0)  # Tune has stopped the trial. `finally` blocks still run.


#: Set in a script's own process.
current: Reporter | None = None

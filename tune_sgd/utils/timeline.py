"""Recording where a rank's time goes, and writing the records as a Chrome trace."""

import json
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

#: A name, and its start and end in nanoseconds of wall time.
Span = tuple[str, int, int]
_OFF = nullcontext()


class Timeline:
    """One rank's recorder. It is off until `start`."""

    def __init__(self, wait_for_device: Callable[[], None] = lambda: None) -> None:
        self._wait_for_device = wait_for_device
        self._spans: list[Span] | None = None

    def start(self) -> None:
        self._spans = []

    def stop(self) -> list[Span]:
        spans = self._spans or []
        self._spans = None
        return spans

    def span(self, name: str) -> AbstractContextManager[None]:
        return _OFF if self._spans is None else self._record(name, self._spans)

    @contextmanager
    def _record(self, name: str, spans: list[Span]) -> Iterator[None]:
        start = time.time_ns()
        yield
        self._wait_for_device()
        spans.append((name, start, time.time_ns()))


def write_chrome_trace(path: str | os.PathLike[str], ranks: Sequence[Sequence[Span]]) -> None:
    origin = min((start for spans in ranks for _, start, _ in spans), default=0)
    events: list[dict[str, object]] = []
    for rank, spans in enumerate(ranks):
        row = {"pid": 0, "tid": rank}
        events.append({"ph": "M", "name": "thread_name", "args": {"name": f"rank {rank}"}, **row})
        for name, start, end in spans:
            times_us = {"ts": (start - origin) / 1e3, "dur": (end - start) / 1e3}
            events.append({"ph": "X", "name": name, **times_us, **row})
    with open(path, "w", encoding="utf-8") as file:
        json.dump({"traceEvents": events, "displayTimeUnit": "ms"}, file)

"""A progress bar for a call on a pool."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tune_sgd.pool.base import Pool

_POLL_S = 0.2


@contextmanager
def progress_bar(pool: Pool, label: str) -> Iterator[None]:
    """Shows rank 0's batches while the block runs, if standard error is a terminal."""
    if not getattr(sys.stderr, "isatty", bool)():
        yield
        return
    from tqdm import tqdm

    finished = threading.Event()

    def show() -> None:
        # A call that is over before the first poll draws nothing.
        if finished.wait(_POLL_S):
            return
        with tqdm(desc=label, unit="batch", leave=False) as bar:
            while not finished.is_set():
                if (progress := pool.progress()) is not None:
                    bar.total = progress[1]
                    bar.update(progress[0] - bar.n)
                finished.wait(_POLL_S)

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()

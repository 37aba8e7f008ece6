"""A progress bar for a call on a pool."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tune_sgd.pool.pool import Pool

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
        # The delay keeps a call that is over before the first poll from drawing anything.
        with tqdm(desc=label, unit="batch", leave=False, delay=_POLL_S) as bar:
            while not finished.wait(_POLL_S):
                if (progress := pool.progress()) is not None:
                    bar.total = progress[1]
                    bar.update(progress[0] - bar.n)

    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()

"""Going on with smaller micro-batches after memory has run out, where that learns the same."""

import dataclasses
import logging
import time
from pathlib import Path
from typing import Any

from tune_sgd.checks.rehearser import FailedError
from tune_sgd.checks.running import run_check
from tune_sgd.checks.search import Search
from tune_sgd.errors import ReplicaMemoryError
from tune_sgd.pool.session import Session
from tune_sgd.settings.spec import RunSpec

logger = logging.getLogger(__name__)
#: The samples of a worker's part, in the rehearsal that shows whether cutting it changes anything.
_REHEARSED = 2


def in_smaller_parts(
    session: Session[Any], origin: tuple[Path, int] | None, iteration: int, error: Exception
) -> dict[str, Any]:
    """The result of `iteration`, trained again from a checkpoint and its iteration, or from 0.

    Raises `error` if no micro-batch fits, or if micro-batches would change what is learned.
    """
    spec = session.spec
    checkpoint, done = origin or (None, 0)
    session.begin(spec)
    size = session.read(lambda runner: runner.largest_part())[0] or 1
    is_gone = checkpoint is not None and not checkpoint.exists()
    if size == 1 or is_gone or _depends_on_parts(session) or not _is_same_in_parts(session):
        raise error
    while size > 1:
        size = -(-size // 2)
        logger.warning("Memory ran out, so this trial goes on with micro_batch_size=%d.", size)
        session.begin(_changed(spec, micro_batch_size=size))
        try:
            if checkpoint is not None:
                session.load(checkpoint)
            for _ in range(done, iteration):
                start = time.perf_counter()
                result: dict[str, Any] = session.change(lambda r: r.iterate(), fatal=True)[0]
        except ReplicaMemoryError:
            continue
        # Only a step shows whether the model draws random numbers by a function.
        if not _depends_on_parts(session):
            return result | {"time_this_iter_s": time.perf_counter() - start}
        break
    raise error


def _depends_on_parts(session: Session[Any]) -> bool:
    return any(session.read(lambda runner: runner.depends_on_ranks()))


def _is_same_in_parts(session: Session[Any]) -> bool:
    """Compares gradients, since a model or a loss may mix the samples of a batch."""
    spec = session.spec
    parts = spec.settings.virtual_workers or session.pool.size
    session.begin(_changed(spec, batch_size=_REHEARSED * parts, micro_batch_size=1))
    try:
        return run_check(session, ["workers"], Search(), {})[0].outcome == "same"
    except FailedError:
        return False


def _changed(spec: RunSpec[Any], **settings: int) -> RunSpec[Any]:
    return dataclasses.replace(spec, settings=dataclasses.replace(spec.settings, **settings))

"""Without this, TensorBoard loses rows when a trial starts twice in a second."""

import functools
import time
from typing import Any

from tune_sgd.patches.tune.base import Around, workaround


@workaround("ray.tune.logger.TBXLoggerCallback", "log_trial_start")
def keep_events(logger: Any, trial: Any) -> Around:
    writer = logger._summary_writer_cls
    # Tune names a file after the second. TensorBoard reads them in the order of their names.
    suffix = f".{time.time_ns()}"
    logger._summary_writer_cls = functools.partial(writer, filename_suffix=suffix)
    yield None
    logger._summary_writer_cls = writer

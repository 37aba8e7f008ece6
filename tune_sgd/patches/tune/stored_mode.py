"""Without this, a sweep's folder does not say whether its metric was to rise or to fall."""

import inspect
from typing import Any

from tune_sgd.patches.tune.base import CONTROLLER, Around, workaround
from tune_sgd.storage.history import GOAL_KEY


@workaround(CONTROLLER, "save_to_dir")
def store_goal(controller: Any) -> Around:
    # Tune's snapshot holds the controller's attributes, and a restore brings them back.
    if not getattr(controller, GOAL_KEY, None):
        scheduler = controller.scheduler_alg
        mode = _mode_of_run() or getattr(scheduler, "_mode", None)
        setattr(controller, GOAL_KEY, mode and [controller._metric or scheduler.metric, mode])
    yield None


def _mode_of_run() -> str | None:
    """`tune.run` hands its mode to no object that keeps it under the default scheduler."""
    frame = inspect.currentframe()
    while frame and (frame.f_globals["__name__"], frame.f_code.co_name) != ("ray.tune.tune", "run"):
        frame = frame.f_back
    return frame.f_locals["mode"] if frame else None

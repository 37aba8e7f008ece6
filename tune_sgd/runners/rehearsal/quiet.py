"""Keeping a rehearsal out of the user's console and trackers."""

import builtins
import contextlib
import os
import sys
import time
import warnings
from typing import Any

from tune_sgd.training.trackers import TrackerRuns
from tune_sgd.utils import rehearsal
from tune_sgd.utils.wrapping import replaced

#: The first is for code that has no `trial.checking`.
_VARIABLES = {"TUNE_SGD_CHECKING": "1", "WANDB_MODE": "disabled"}


def keep_quiet(stack: contextlib.ExitStack) -> None:
    """Lasts until `stack` is closed."""
    original = builtins.print

    # Not by replacing sys.stdout, which a log handler that is made now would keep.
    def print(*args: Any, file: Any = None, **kwargs: Any) -> None:
        if rehearsal.running is None or file not in (None, sys.stdout):
            original(*args, file=file, **kwargs)

    stack.enter_context(replaced(builtins, "print", print))
    # The trial gives the same warnings. Filters that the user's imports set must stay.
    stack.callback(_forget_shown_warnings)
    stack.enter_context(replaced(warnings, "showwarning", lambda *args, **kwargs: None))
    if TrackerRuns().has_users_wandb_run:
        stack.enter_context(replaced(sys.modules["wandb"], "log", lambda *args, **kwargs: None))
    else:
        _end_wandb()
        stack.callback(_end_wandb)
    for name, value in _VARIABLES.items():
        stack.callback(_restore_variable, name, os.getenv(name))
        os.environ[name] = value
    stack.callback(_delete_mlflow_run, time.time())


def _forget_shown_warnings() -> None:
    """Python shows a warning once, until its filters are touched."""
    with warnings.catch_warnings():
        pass


def _restore_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _end_wandb() -> None:
    """wandb reads its variables once, until it is torn down."""
    if teardown := getattr(sys.modules.get("wandb"), "teardown", None):
        teardown()


def _delete_mlflow_run(since: float) -> None:
    mlflow: Any = sys.modules.get("mlflow")
    run = mlflow and mlflow.last_active_run()
    if run and run.info.start_time >= int(since * 1000):
        mlflow.delete_run(run.info.run_id)

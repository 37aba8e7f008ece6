"""Ending the runs that a trial has begun in wandb or MLflow, which would outlive it."""

import sys
from typing import Any


class TrackerRuns:
    """Make it as a trial begins. A run that is active by then is the user's own, and stays."""

    def __init__(self) -> None:
        self._wandb = _wandb_run()
        self._mlflow = _mlflow_run()

    @property
    def has_users_wandb_run(self) -> bool:
        return self._wandb is not None

    def end(self) -> None:
        """Otherwise the next trial in this process would log to the same runs."""
        if (run := _wandb_run()) not in (None, self._wandb):
            run.finish()
        if _mlflow_run() not in (None, self._mlflow):
            sys.modules["mlflow"].end_run()


def _wandb_run() -> Any:
    return getattr(sys.modules.get("wandb"), "run", None)


def _mlflow_run() -> str | None:
    mlflow: Any = sys.modules.get("mlflow")
    run = mlflow and mlflow.active_run()
    return run.info.run_id if run else None

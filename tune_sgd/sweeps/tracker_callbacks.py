"""Making Tune's callbacks for wandb and MLflow log each trial to one run, in all calls."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from ray.tune.experiment import Trial

from tune_sgd.utils import tracker_runs
from tune_sgd.utils.wrapping import replaced, wrapped


def keep_runs_whole(callback: Any, sweep_id: str, stack: ExitStack) -> None:
    """Changes such a callback until `stack` is closed, and leaves any other alone."""
    # By name, since importing either class imports its tracker.
    kinds = {kind.__name__ for kind in type(callback).__mro__}
    if kinds.isdisjoint({"WandbLoggerCallback", "MLflowLoggerCallback"}):
        return
    begun: set[Trial] = set()

    def start(log: Callable[[Trial], None], trial: Trial) -> None:
        name = f"{trial.trial_id}_{sweep_id}"
        begun.add(trial)
        with ExitStack() as undo:
            if "WandbLoggerCallback" in kinds:
                options = {"id": name, "resume": "allow", "name": trial.trial_id} | callback.kwargs
                undo.enter_context(replaced(callback, "kwargs", options))
            else:
                tracker_runs.continue_run(name)
                undo.callback(tracker_runs.continue_run, "")
            log(trial)

    def end(log: Callable[..., None], trial: Trial, failed: bool = False) -> None:
        # A trial may be stopped before it has begun.
        if trial in begun:
            begun.remove(trial)
            log(trial, failed)

    def finish(end_experiment: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        # The callback for wandb would wait half an hour for the runs of unfinished trials.
        for trial in [*begun]:
            callback.log_trial_end(trial)
        end_experiment(*args, **kwargs)

    stack.enter_context(wrapped(callback, "log_trial_start", start))
    stack.enter_context(wrapped(callback, "log_trial_end", end))
    stack.enter_context(wrapped(callback, "on_experiment_end", finish))

"""What `sweep` needs of Tune's private names, to make trials that go on from an earlier call."""

from pathlib import Path
from typing import Any

from ray.tune import Checkpoint
from ray.tune.experiment import Trial

from tune_sgd.errors import RAY_CHANGED, TuneSGDError, warn_changed
from tune_sgd.patches.tune.donor_checkpoint import offered_checkpoint


def put_in_folder(trial: Trial, name: str) -> None:
    """Tune's `trial_dirname_creator` would add a suffix to a name that it has seen."""
    trial.relative_logdir = trial.storage.trial_dir_name = name  # type: ignore[assignment,union-attr]
    trial.init_local_path()


def go_on_from(trial: Any, checkpoint: Path, result: dict[str, Any]) -> None:
    """Tune's `restore_path` would count iterations and checkpoints from 0 again."""
    try:
        from ray.train._internal.session import _TrainingResult

        trial.storage.current_checkpoint_index = int(checkpoint.name.rpartition("_")[2]) - 1
        trial.on_checkpoint(_TrainingResult(Checkpoint.from_directory(checkpoint), result))
    except RAY_CHANGED as error:
        # A warning would not do: the trial would start again, and report its rows twice.
        raise TuneSGDError(
            f"This version of Ray differs from what tune_sgd expects ({error!r}), so trial "
            f"{trial.trial_id} cannot go on from its checkpoint, which is kept. Upgrade tune_sgd, "
            "or install Ray 2.61."
        ) from error


def offered_checkpoints(scheduler: Any) -> list[Any]:
    """Those that PBT would give to a clone."""
    states = getattr(scheduler, "_trial_state", {})
    is_pbt = isinstance(states, dict)
    live = [state for trial, state in states.items() if not trial.is_finished()] if is_pbt else []
    return [offered_checkpoint(state) for state in live]


def set_goal(scheduler: Any, metric: str, mode: str) -> str | None:
    """Gives a scheduler the metric and mode that it lacks. Returns its own mode for `metric`."""
    own_mode = getattr(scheduler, "_mode", None)
    scheduler.set_search_properties(
        None if scheduler.metric else metric, None if own_mode else mode
    )
    return own_mode if scheduler.metric == metric else None


def most_iterations(asha: Any) -> Any:
    """None if it counts something else."""
    try:
        return asha._max_t if asha._time_attr == "training_iteration" else None
    except RAY_CHANGED as error:
        warn_changed("a larger max_t does not extend the sweep", error)
        return None


def has_limit(scheduler: Any) -> bool:
    return hasattr(scheduler, "_max_t") or hasattr(scheduler, "_max_t_attr")

"""What `sweep` needs of Tune's private names, to make trials that go on from an earlier call."""

from pathlib import Path
from typing import Any

from ray.tune import Checkpoint
from ray.tune.experiment import Trial
from ray.tune.schedulers import TrialScheduler
from ray.tune.utils.util import unflatten_dict

from tune_sgd.patches.changes import refusing_if_changed, replace, warning_if_changed
from tune_sgd.patches.tune import goals, pbt
from tune_sgd.patches.tune.searches import searchers_in


def put_in_folder(trial: Trial, name: str) -> None:
    """Names a trial's folder. Tune's `trial_dirname_creator` adds a suffix to a name in use."""
    with refusing_if_changed("trials cannot be stored where the sweep looks for them"):
        replace(trial, relative_logdir=name)
        replace(trial.storage, trial_dir_name=name)
    trial.init_local_path()


def go_on_from(trial: Any, checkpoint: Path, result: dict[str, Any]) -> None:
    """Restores a trial. Tune's `restore_path` would count iterations and checkpoints from 0."""
    consequence = f"trial {trial.trial_id} cannot go on from its checkpoint, which is kept"
    with refusing_if_changed(consequence):
        from ray.train._internal.session import _TrainingResult

        # A new trial's index is -1, and `on_checkpoint` adds 1.
        trial.storage.current_checkpoint_index += int(checkpoint.name.rpartition("_")[2])
        trial.on_checkpoint(_TrainingResult(Checkpoint.from_directory(checkpoint), result))


def withdraw(shown_controller: Any, trial: Trial) -> None:
    """Ends a trial that waits. One whose actor is already starting is left to its first result."""
    with warning_if_changed("a trial that was told to stop trains one more iteration"):
        controller = shown_controller._tune_controller
        actor = controller._trial_to_actor.get(trial)
        if actor not in controller._actor_manager._live_actors_to_ray_actors_resources:
            # Or Tune would keep an idle actor for it.
            if trial in controller._staged_trials:
                controller._unstage_trial_with_resources(trial)
            controller.stop_trial(trial)


def drop_running_means(trial: Any) -> None:
    """Tune keeps two queues for each key of an ended trial, and nothing reads them."""
    with warning_if_changed("a long sweep takes more memory"):
        replace(trial.run_metadata, metric_n_steps={})


def offered_checkpoints(scheduler: TrialScheduler | None) -> list[Checkpoint | None]:
    """The checkpoints that PBT would give to a clone."""
    with warning_if_changed("a checkpoint is deleted that PBT is about to clone"):
        states = pbt.trial_states(scheduler).items()
        return [pbt.offered_checkpoint(state) for trial, state in states if not trial.is_finished()]
    return []


def set_goal(scheduler: TrialScheduler, metric: str, mode: str) -> str | None:
    """Gives a scheduler the metric and mode that it lacks. Returns its own mode for `metric`."""
    with refusing_if_changed("the scheduler cannot be given the sweep's mode"):
        own_mode = goals.scheduler_mode(scheduler)
    scheduler.set_search_properties(
        None if scheduler.metric else metric, None if own_mode else mode
    )
    return own_mode if scheduler.metric == metric else None


def most_iterations(asha: TrialScheduler | None) -> int | None:
    """ASHA's `max_t`. None if it counts something else than iterations."""
    with warning_if_changed("a larger max_t does not extend the sweep"):
        return goals.most_iterations(asha)
    return None


def points_to_evaluate(searcher: Any) -> list[dict[str, Any]]:
    """As nested configs. Tune's searchers keep them under this name, and its wrappers inside."""
    points = getattr(searchers_in(searcher)[-1], "_points_to_evaluate", None) or []
    return [unflatten_dict(point) for point in points if isinstance(point, dict)]


def has_limit(scheduler: object) -> bool:
    """Whether the scheduler ends every trial by itself, as ASHA and HyperBand do."""
    return hasattr(scheduler, "_max_t") or hasattr(scheduler, "_max_t_attr")

"""All use of Ray's private names: workarounds for faults in Tune, and a trial's storage.

A workaround wraps one of Tune's methods. It is installed when a trainable of this package is
first run, and acts on that kind of trial alone. If Ray has changed under it, it warns and Tune
goes on as it would without it. tests/trial/test_workarounds.py shows each fault.
"""

from __future__ import annotations

import functools
import importlib
import logging
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ray.tune import Trainable
from ray.tune.experiment import Trial

#: A generator that runs up to its `yield` before Tune's method, and the rest after it. It
#: yields True to skip the method.
_Around = Callable[..., Iterator[bool | None]]
_RAY_CHANGED = (AttributeError, ImportError, KeyError, TypeError)
_CONTROLLER = "ray.tune.execution.tune_controller.TuneController"
_PBT = "ray.tune.schedulers.PopulationBasedTraining"
_TRIAL = "ray.tune.experiment.trial.Trial"


class Workaround(NamedTuple):
    owner: str
    method: str
    #: What happens without it.
    fault: str
    around: _Around


WORKAROUNDS: dict[str, Workaround] = {}
#: The names of those that act. One that fails is taken out.
ENABLED: set[str] = set()
_installed: set[str] = set()


class Storage(NamedTuple):
    """A trial's folder, wherever the experiment is stored."""

    filesystem: Any
    path: str
    #: The folders of the trial's latest checkpoint and of the next.
    last_checkpoint: str
    next_checkpoint: str


def storage_of(trainable: Trainable) -> Storage | None:
    """None for a trainable that runs outside Tune."""
    try:
        if (storage := trainable._storage) is None:
            return None
        index, name = storage.current_checkpoint_index, storage._make_checkpoint_dir_name
        return Storage(
            storage.storage_filesystem, storage.trial_fs_path, name(index), name(index + 1)
        )
    except _RAY_CHANGED as error:
        _warn("trials keep no history of their own", error)
        return None


def quiet_checkpoint_logs() -> None:
    """Keeps a coordinator from printing a line at each save and restore."""
    for name in ("ray.train._internal.storage", "ray.tune.trainable.trainable"):
        logging.getLogger(name).setLevel(logging.WARNING)


def install_workarounds() -> None:
    for name in WORKAROUNDS.keys() - _installed:
        _installed.add(name)
        try:
            _wrap(name, WORKAROUNDS[name])
        except _RAY_CHANGED as error:
            _warn(WORKAROUNDS[name].fault, error)


def is_ours(trial: Trial) -> bool:
    return hasattr(trial.get_trainable_cls(), "_worker_class")


def _wrap(name: str, workaround: Workaround) -> None:
    module, _, class_name = workaround.owner.rpartition(".")
    owner = getattr(importlib.import_module(module), class_name)
    original = getattr(owner, workaround.method)

    def advance(steps: Callable[[], Iterator[bool | None]]) -> bool | None:
        try:
            return next(steps(), None)
        except _RAY_CHANGED as error:
            ENABLED.discard(name)
            _warn(workaround.fault, error)
            return None

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if name not in ENABLED:
            return original(*args, **kwargs)
        steps = functools.cache(lambda: workaround.around(*args, **kwargs))
        if advance(steps):
            return None
        try:
            return original(*args, **kwargs)
        finally:
            if name in ENABLED:
                advance(steps)

    setattr(owner, workaround.method, wrapped)


def _warn(fault: str, error: Exception) -> None:
    warnings.warn(
        f"This version of Ray differs from what tune_sgd expects ({error!r}), so it may be that "
        f"{fault}. Upgrade tune_sgd, or install Ray 2.61.",
        stacklevel=1,
    )


def _workaround(owner: str, method: str, fault: str) -> Callable[[_Around], _Around]:
    def register(around: _Around) -> _Around:
        WORKAROUNDS[around.__name__] = Workaround(owner, method, fault, around)
        ENABLED.add(around.__name__)
        return around

    return register


@_workaround(
    "ray.tune.logger.JsonLoggerCallback",
    "_restore_from_remote",
    "result.json loses rows when a trial starts again",
)
def keep_rows(logger: Any, file_name: str, trial: Any) -> Iterator[bool]:
    # Tune would copy the stored file, which lags by up to a sync period, over the local one.
    yield Path(trial.local_path, file_name).exists() and is_ours(trial)


@_workaround(
    "ray.tune.logger.TBXLoggerCallback",
    "log_trial_start",
    "TensorBoard loses rows when a trial starts twice in a second",
)
def keep_events(logger: Any, trial: Any) -> Iterator[None]:
    writer = logger._summary_writer_cls
    if is_ours(trial):
        logger._summary_writer_cls = functools.partial(writer, filename_suffix=event_file_suffix())
    yield None
    logger._summary_writer_cls = writer


@_workaround(_TRIAL, "should_checkpoint", "tune.run keeps no final checkpoint unless asked to")
def keep_final_model(trial: Any) -> Iterator[None]:
    config = trial.run_metadata.checkpoint_manager.checkpoint_config
    # The trials of an experiment may share this object, but they share their trainable too.
    if config.checkpoint_at_end is None and trial.last_result.get("done") and is_ours(trial):
        config.checkpoint_at_end = True
    yield None


@_workaround(_TRIAL, "set_config", "Tuner.restore undoes mutations if the config holds functions")
def keep_mutations(trial: Any, config: dict[str, Any]) -> Iterator[None]:
    # A restore rebuilds each config from the trial's first, in which functions are placeholders.
    if config is not trial.config and is_ours(trial):
        first = trial._Trial__unresolved_config
        trial._Trial__unresolved_config = {
            key: first[key] if key in first and trial.config.get(key) is value else value
            for key, value in config.items()
        }
    yield None


@_workaround(_PBT, "on_trial_add", "Tuner.restore draws new values for what only PBT samples")
def keep_first_samples(pbt: Any, controller: Any, trial: Any) -> Iterator[None]:
    before = set(trial.config)
    yield None
    if is_ours(trial):
        sampled = {key: value for key, value in trial.config.items() if key not in before}
        trial._Trial__unresolved_config = trial._Trial__unresolved_config | sampled


@_workaround(
    _CONTROLLER,
    "_schedule_trial_pause",
    "a trial that is paused during a save ends at its next checkpoint",
)
def forget_stop(controller: Any, trial: Any, should_checkpoint: bool = True) -> Iterator[None]:
    yield None
    if (
        not should_checkpoint
        and trial.trial_id in controller._cached_trial_decisions
        and is_ours(trial)
    ):
        del controller._cached_trial_decisions[trial.trial_id]


@_workaround(
    _PBT,
    "_exploit",
    "a clone takes its donor's turn for ever if one trial fits at a time",
)
def let_donor_run(pbt: Any, controller: Any, trial: Any, donor: Trial) -> Iterator[None]:
    # The trial that is furthest behind runs next, and a clone is level with its donor. If it wins
    # the tie and then scores worse, it is cloned from the same checkpoint again.
    yield None
    if not pbt._synch and is_ours(trial):
        pbt._trial_state[trial].last_train_time += 1e-6


@_workaround(_PBT, "_log_config_on_step", "a replay mutates at the wrong iteration")
def log_exploit(
    pbt: Any, _: Any, donor_state: Any, trial: Any, donor: Trial, config: Any
) -> Iterator[None]:
    # Tune logs the donor's last processed result, which need not be the one that is cloned.
    metadata = donor.run_metadata
    processed = metadata.last_result
    if is_ours(trial):
        metadata.last_result = donor_state.last_result
    yield None
    metadata.last_result = processed


@_workaround(_CONTROLLER, "_maybe_cache_trial_actor", "an exploit starts its replicas anew")
def cache_actor(controller: Any, trial: Any) -> Iterator[None]:
    # Tune caches an actor only for a trial that is already queued, which a paused one is not.
    with ExitStack() as undo:
        if _keeps_warm(controller) and is_ours(trial):
            controller._reuse_actors = True
            undo.enter_context(_room_in_cache(controller, [trial, *controller._paused_trials]))
            if not controller._staged_trials:
                controller._staged_trials.add(trial)
                undo.callback(controller._staged_trials.remove, trial)
        yield None


@_workaround(_CONTROLLER, "_cleanup_cached_actors", "an exploit starts its replicas anew")
def keep_cached_actors(controller: Any, force_all: bool = False) -> Iterator[None]:
    paused = []
    if _keeps_warm(controller) and controller._actor_cache.num_cached_objects:
        # Idle actors of one size must give way to a queued trial of another.
        queued = {trial.placement_group_factory for trial in controller._staged_trials}
        paused = [t for t in controller._paused_trials if queued <= {t.placement_group_factory}]
    with _room_in_cache(controller, paused):
        yield None


def _keeps_warm(controller: Any) -> bool:
    return getattr(controller.scheduler_alg, "keeps_replicas_warm", False)


@contextmanager
def _room_in_cache(controller: Any, trials: Iterable[Trial]) -> Iterator[None]:
    requests = [trial.placement_group_factory for trial in trials]
    for request in requests:
        controller._actor_cache.increase_max(request)
    yield
    for request in requests:
        controller._actor_cache.decrease_max(request)


def event_file_suffix() -> str:
    """An event file is named after the second, so a later one would overwrite it."""
    # TensorBoard reads a folder's files in the order of their names.
    return f".{time.time_ns()}"

"""The coordinator: a Tune `Trainable` that drives a pool of replicas."""

from __future__ import annotations

import copy
import dataclasses
import json
import logging
import os
import tempfile
import time
import uuid
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import ray
from ray.tune import PlacementGroupFactory, Trainable

from tune_sgd.checks.findings import Finding
from tune_sgd.checks.running import ALL, run_check
from tune_sgd.checks.search import Search
from tune_sgd.errors import CheckpointError, SettingsError, warn
from tune_sgd.patches import shared_values
from tune_sgd.patches import tune as patches
from tune_sgd.patches.ray_data import check_pipelines
from tune_sgd.patches.tune.searches import Searched
from tune_sgd.patches.tune.storage import (
    TrialGoal,
    checkpoint_in,
    quiet_checkpoint_logs,
    storage_of,
    undoing_failed_save,
)
from tune_sgd.pool.growth import Growth
from tune_sgd.pool.launchers.base import Launcher
from tune_sgd.pool.launchers.ray_actors import RayLauncher
from tune_sgd.pool.pool import Pool, may_grow
from tune_sgd.pool.process import show_gpus
from tune_sgd.pool.script_switches import script_switches
from tune_sgd.pool.session import Session
from tune_sgd.settings.groups import PoolSettings, TrialSettings
from tune_sgd.settings.sources import (
    SettingsSource,
    flat_names,
    misspelt_settings,
    resolve,
    resolve_resources,
    shadowed_settings,
)
from tune_sgd.settings.spec import RunSpec, TrialInfo
from tune_sgd.storage.history_writer import HistoryWriter
from tune_sgd.storage.own_files import list_checkpoint_files, names_in
from tune_sgd.trial import resources
from tune_sgd.trial.checking import TrialCheck, search_of
from tune_sgd.trial.naming import checksums_for, name_for
from tune_sgd.trial.stored_checkpoints import whole_or_earlier
from tune_sgd.utils.files import CHECKPOINT_FILE, retrying, sync
from tune_sgd.utils.metrics import CANNOT_PAUSE
from tune_sgd.utils.read_files import RECORD_FILE

if TYPE_CHECKING:
    from tune_sgd.runners.base import Runner

logger = logging.getLogger(__name__)


class PoolTrainable(Trainable):
    """What all trainables of this package share. A subclass names its runner's settings."""

    _settings_class: ClassVar[type[TrialSettings]]
    #: What stored experiments call this class, if not its name. Tune resumes only under that one.
    _stored_name: ClassVar[str | None] = None
    #: The settings from `as_trainable`.
    _bound: ClassVar[SettingsSource] = SettingsSource(TrialSettings, {})
    _checksums: ClassVar[dict[str, str]] = {}
    #: Bound by `sweep`. Under plain Tune, the goal comes with the trial's storage.
    _bound_goal: ClassVar[TrialGoal | None] = None
    _is_forced: ClassVar[bool] = False
    _sweep_id: ClassVar[str] = ""
    #: For a trainable that is built by hand. Under Tune, replicas are actors in its reservation.
    _launcher_class: ClassVar[type[Launcher]] = RayLauncher

    _session: Session[Runner[Any]] | None = None
    _growth: Growth
    _check: TrialCheck
    _history: HistoryWriter | None = None
    _working_dir: str | None = None
    _files_read: dict[str, str] | None = None
    #: The last one that was loaded or stored on this machine, and its iteration.
    _last_checkpoint: tuple[Path, int] | None = None

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # As by tune.with_resources, which hides the method that would do this.
        if "default_resource_request" in vars(cls):
            patches.install()

    @classmethod
    def _bind(cls, source: SettingsSource) -> type[Self]:
        resolve_resources(source)
        patches.install_early()
        bound = source.serialize(cls._launcher_class.serialized)
        attributes = {
            "_bound": bound,
            "_checksums": checksums_for(source),
            "__module__": cls.__module__,
        }
        return type(name_for(cls._stored_name or cls.__name__, source), (cls,), attributes)

    @classmethod
    def _spec_for(cls, config: dict[str, Any], default_seed: int) -> RunSpec[Any]:
        source = SettingsSource.from_trial_config(cls._settings_class, config)
        source = source.serialize(cls._launcher_class.serialized)
        return resolve(cls._settings_class, cls._bound, source, default_seed=default_seed)

    @classmethod
    def _search(cls, searched: Searched) -> Search:
        """A subclass's own methods may read the config too."""
        subclasses = cls.__mro__[: cls.__mro__.index(PoolTrainable)]
        return search_of(searched, [each for kind in subclasses for each in vars(kind).values()])

    @classmethod
    def _check_alone(
        cls, session: Session[Any], search: Search, config: Mapping[str, Any]
    ) -> list[Finding]:
        """All comparisons, outside a sweep."""
        return run_check(session, ALL, search, config)

    @classmethod
    def _announce(cls, searched: Searched) -> str:
        """In the driver: tells a run's trials what they need. Returns the key for their goal."""
        key = uuid.uuid4().hex
        shared_values.put(key, cls._search(searched))
        shared_values.put(f"{key}/switches", script_switches())
        return key

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> PlacementGroupFactory:
        """One bundle for the coordinator and one for each replica. It never starts Ray."""
        # The only method of a trainable that Tune calls in the driver.
        if ray.is_initialized():
            patches.install()
        for key, setting in misspelt_settings(cls._settings_class, config).items():
            warn(
                f"{key!r} is taken for a hyperparameter. Did you mean the setting {setting!r}? If "
                "not, move it under the key 'config' to silence this."
            )
        try:
            source = SettingsSource.from_trial_config(cls._settings_class, config)
            pool, trial = resolve_resources(cls._bound, source)
        except SettingsError:
            return resources.placeholder_request()
        for key in shadowed_settings(cls._settings_class, config):
            warn(
                f"{key!r} is taken for a hyperparameter. For the setting of that name, write "
                f"'tune_sgd': {{{key!r}: ...}}. To silence this, move it under the key 'config'."
            )
        return resources.request(pool, trial)

    def setup(self, config: dict[str, Any], **parameters: Any) -> None:
        """Checks the settings and launches the replicas. Tune calls it, also for each reuse.

        `parameters` come from `tune.with_parameters`, and join the hyperparameters.
        """
        group = self._settings_class
        for name in parameters.keys() & flat_names(group):
            raise SettingsError(
                f"The setting {name} came by with_parameters. Bind it with as_trainable."
            )
        for name in shadowed_settings(group, parameters):
            warn(f"{name!r} is taken for a hyperparameter. Bind the setting with as_trainable.")
        # Nothing here waits for a replica: after an error in setup, Tune would skip `cleanup`,
        # and after one in `reset_config` it would not retry the trial.
        spec = self._spec_for(parameters | config, zlib.crc32(self.trial_id.encode()) >> 1)
        key = self._goal().run_key
        switches = shared_values.get(f"{key}/switches") if key else None
        spec = dataclasses.replace(spec, trial=self._trial_facts(), switches=switches)
        launcher = self._new_launcher(spec, config)
        self._end_history()
        self._files_read = None
        self._last_checkpoint = None
        if not launcher.settings.num_workers:
            check_pipelines()
        if self._session is not None and _can_keep(self._session, spec, launcher.settings):
            self._session.pool.configure(launcher.settings)
            self._session.begin(spec)
            self._growth.begin()
        else:
            self.cleanup()
            self._working_dir = os.getenv("TUNE_ORIG_WORKING_DIR")
            self._session = Session(Pool(launcher, spec), spec)
            self._growth = Growth(self._session)
        self._check = TrialCheck(self._session, self._goal().run_key, config)
        self._growth.verify = self._check.before_growing
        if self._working_dir and self.trial_resources and not launcher.settings.num_workers:
            # Tune has just moved this process to the trial's folder. Real replicas stay behind.
            os.chdir(self._working_dir)
        storage = storage_of(self)
        if storage is not None:
            self._history = HistoryWriter(storage.filesystem, storage.path, self.trial_id, config)

    def reset(self, *args: Any, **kwargs: Any) -> bool:
        """Prepares a reused actor for another trial. Tune calls it."""
        if self._session is not None and not self._session.pool.settings.num_workers:
            self._working_dir = os.getcwd()  # An initialization_hook may have changed it.
        return super().reset(*args, **kwargs)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Starts another trial on the same replicas. Tune calls it under `reuse_actors=True`."""
        self.setup(copy.deepcopy(new_config))
        return True

    def step(self) -> dict[str, Any]:
        """One iteration. Tune calls it."""
        session = self._live_session()
        storage = storage_of(self)
        result = self._iterate()
        result.update(time_setup_s=session.take_setup_time(), restarts=session.restarts)
        if storage is not None:
            # Result.from_path gives a checkpoint the last row that names it.
            result["checkpoint_dir_name"] = storage.next_checkpoint
        if session.spec.settings.stop_on_divergence and result["diverged"]:
            result["done"] = True
        return result

    def log_result(self, result: dict[str, Any]) -> None:
        """Adds the result to the trial's history. Tune calls it."""
        if self._history is not None:
            self._history.add_result(result)

    def save(self, checkpoint_dir: str | None = None) -> Any:
        """Saves and stores a checkpoint, and adds that to the trial's history. Tune calls it."""
        start = time.perf_counter()
        saved = retrying(lambda: self._store(checkpoint_dir))
        if self._history is not None and (storage := storage_of(self)) is not None:
            self._history.add_checkpoint(storage.last_checkpoint, time.perf_counter() - start)
        return saved

    def restore(self, checkpoint_path: Any) -> None:
        """Passes over a checkpoint of this trial's that is cut short. Tune calls it."""
        if (storage := storage_of(self)) is not None:
            checkpoint_path = retrying(lambda: whole_or_earlier(checkpoint_path, storage.path))
        super().restore(checkpoint_path)

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """Writes checkpoint.pt. Tune calls it."""
        # `save` waits for the disk, once the file is where it will stay.
        session = self._live_session()
        try:
            session.save(Path(checkpoint_dir, CHECKPOINT_FILE), durable=False)
        except CheckpointError as error:
            if not Path(checkpoint_dir).is_relative_to(tempfile.gettempdir()):
                raise
            raise CheckpointError(
                f"{error} Tune writes each checkpoint to the temporary folder first. If that is "
                "full, set TMPDIR to a larger one before Ray starts."
            ) from error.__cause__
        if self._files_read is None and session.spec.trial.notes_files:
            self._files_read = session.read(lambda runner: runner.files_read())[0]
        if self._files_read:
            Path(checkpoint_dir, RECORD_FILE).write_text(json.dumps(self._files_read))
        if self._history is not None:
            self._history.mark(checkpoint_dir)

    def load_checkpoint(self, checkpoint: Any) -> None:
        """Goes on from a checkpoint, with this trial's hyperparameters. Tune calls it."""
        session = self._live_session()
        self._check.before_training()
        if self._history is not None:
            self._history.restored_from(checkpoint)
        fault = self.iteration and self._check.inexact_pause()
        if fault and self._history is not None and self._history.has_inherited:
            raise SettingsError(f"This trial cannot start from another's checkpoint. {fault}")
        if fault:
            self._replay(self.iteration)
        else:
            session.load(checkpoint)
            self._last_checkpoint = Path(checkpoint), self.iteration

    def cleanup(self) -> None:
        """Ends the replicas. Tune calls it."""
        if self._session is not None:
            self._session.close()
        self._give_back()
        self._end_history()

    def _iterate(self) -> dict[str, Any]:
        session = self._live_session()
        check = self._check
        check.before_training()
        fault = check.inexact_pause() if check.restores_unasked else None
        if fault:
            self._growth.stop_growing(fault)
        restarts = session.restarts
        result = self._growth.iterate(left=self._goal().last_iteration - self.iteration)
        if fault and session.restarts != restarts:
            result = self._replay(self.iteration + 1)
        check.after_training()
        return result | ({CANNOT_PAUSE: True} if check.forbids_pause() else {})

    def _replay(self, iterations: int) -> dict[str, Any]:
        """Trains from the beginning, for code whose checkpoints lack some of its state."""
        session = self._live_session()
        fault = self._check.inexact_pause()
        logger.warning("Training this trial's %d iterations again. %s", iterations, fault)
        self._growth.stop_growing(fault)
        restarts = session.restarts
        while True:
            session.begin(session.spec)
            results = [self._growth.iterate() for _ in range(iterations)]
            if not session.restarts:
                session.restarts = restarts
                return results[-1]
            restarts += session.restarts

    def _give_back(self) -> None:
        """Frees the borrowed workers of a trial that has left this actor."""
        if self._session is not None:
            self._growth.end()

    def _store(self, folder: str | None) -> Any:
        # Tune would leave its own temporary folder behind after an error.
        with (
            tempfile.TemporaryDirectory() as scratch,
            undoing_failed_save(self, Path(folder or scratch)),
        ):
            saved = super().save(folder or (scratch if storage_of(self) else None))
            checkpoint: Any = checkpoint_in(saved)
            if checkpoint and checkpoint.filesystem.type_name == "local":
                path = Path(checkpoint.path)
                list_checkpoint_files(path, names_in(Path(scratch)))
                sync(*path.rglob("*"), path, path.parent)
                self._last_checkpoint = path, self.iteration
        return saved

    def _end_history(self) -> None:
        history = self._history
        self._history = None
        if history is not None:
            history.flush()

    def _live_session(self) -> Session[Runner[Any]]:
        assert self._session is not None, "setup comes first"
        return self._session

    def _trial_facts(self) -> TrialInfo:
        storage = storage_of(self)
        folder = storage.path if storage and storage.filesystem.type_name == "local" else None
        return TrialInfo(
            self.trial_id,
            folder or self.logdir,
            self._goal().metrics,
            notes_files=self._bound_goal is not None,
            accepts_other_data=self._is_forced,
            sweep_id=self._sweep_id,
        )

    def _goal(self) -> TrialGoal:
        storage = storage_of(self)
        return self._bound_goal or (storage.goal if storage else TrialGoal())

    def _new_launcher(self, spec: RunSpec[TrialSettings], config: dict[str, Any]) -> Launcher:
        if self.trial_resources is None:
            by_hand = self._launcher_class(spec.pool)
            by_hand.check_room(spec.pool.num_workers)
            return by_hand
        quiet_checkpoint_logs()
        is_own = type(self).default_resource_request.__func__ is _OWN_REQUEST  # type: ignore[attr-defined]
        asked = None if is_own else self.default_resource_request(config)
        got = self.trial_resources
        pool, bundles = resources.fit_to_reservation(spec.pool, spec.settings, got, asked)
        if pool.num_workers or not pool.use_gpu:
            # Ray leaves all GPUs visible to an actor that has none.
            show_gpus([])
        launcher = RayLauncher(pool)
        launcher.bundles = bundles
        return launcher


def _can_keep(session: Session[Any], spec: RunSpec[Any], pool: PoolSettings) -> bool:
    """Whether the last trial's replicas can serve this one."""
    old = session.pool.settings
    same_shape = (old.num_workers, old.resources) == (pool.num_workers, pool.resources)
    # What a hook did to a process cannot be undone.
    same_hook = session.spec.initialization_hook == spec.initialization_hook
    same_gpus = not pool.use_gpu or session.pool.may_grow == may_grow(spec)
    return same_shape and same_hook and same_gpus and not session.is_closed


_OWN_REQUEST = vars(PoolTrainable)["default_resource_request"].__func__

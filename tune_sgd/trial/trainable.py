"""The coordinator: a Tune `Trainable` that drives a pool of replicas."""

from __future__ import annotations

import copy
import os
import time
import warnings
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import ray
from ray.tune import PlacementGroupFactory, Trainable

from tune_sgd.errors import SettingsError
from tune_sgd.files import CHECKPOINT_FILE
from tune_sgd.pool.actors import make_pool
from tune_sgd.pool.placement import Reservation, Slot
from tune_sgd.pool.session import Session
from tune_sgd.pool.shipping import SharedParcel
from tune_sgd.settings import Layer, PoolSettings, Settings, resolve
from tune_sgd.settings.checks import Check
from tune_sgd.settings.layers import misspelt_settings, resolve_resources
from tune_sgd.trial import ray_private, resources
from tune_sgd.trial.history_writer import HistoryWriter
from tune_sgd.trial.naming import name_for


class PoolTrainable(Trainable):
    """What all trainables of this package share. Subclasses say which worker runs."""

    _worker_class: ClassVar[str]
    _checks: ClassVar[Mapping[str, Check]]
    _required: ClassVar[tuple[str, ...]]
    #: The settings from `as_trainable`.
    _bound: ClassVar[Layer] = Layer({})

    _session: Session | None = None
    _history: HistoryWriter | None = None
    _settings: Settings

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # As by tune.with_resources, which hides the method that would do this.
        if "default_resource_request" in vars(cls):
            ray_private.install_workarounds()

    @classmethod
    def _bind(cls, layer: Layer) -> type[Self]:
        resolve_resources(layer)
        attributes = {"_bound": layer.sealed(SharedParcel), "__module__": cls.__module__}
        return type(name_for(cls.__name__, layer), (cls,), attributes)

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> PlacementGroupFactory:
        """One bundle for the coordinator and one for each replica. It never starts Ray."""
        # The only method of a trainable that Tune calls in the driver.
        if ray.is_initialized():
            ray_private.install_workarounds()
        for key, setting in misspelt_settings(config, cls._checks).items():
            warnings.warn(
                f"{key!r} is taken for a hyperparameter. Did you mean the setting {setting!r}? If "
                "not, move it under the key 'config' to silence this.",
                stacklevel=1,
            )
        try:
            pool, trial = resolve_resources(
                cls._bound, Layer.from_trial_config(config, cls._checks)
            )
        except SettingsError:
            return resources.doomed_request()
        return resources.request(pool, trial)

    def setup(self, config: dict[str, Any], **parameters: Any) -> None:
        """Checks the settings and launches the replicas. Tune calls it, also for each reuse.

        Args:
            config: The trial's.
            **parameters: From `tune.with_parameters`. They join the hyperparameters.
        """
        for name in parameters.keys() & self._checks.keys():
            raise SettingsError(
                f"The setting {name} came by with_parameters. Bind it with as_trainable."
            )
        # Nothing here waits for a replica: after an error in setup, Tune would skip `cleanup`,
        # and after one in `reset_config` it would not retry the trial.
        layer = Layer.from_trial_config(parameters | config, self._checks).sealed(SharedParcel)
        seed = zlib.crc32(self.trial_id.encode()) >> 1
        settings = resolve(self._bound, layer, default_seed=seed, required=self._required)
        pool, slots = settings.pool, None
        if self.trial_resources is not None:
            ray_private.quiet_checkpoint_logs()
            is_own = type(self).default_resource_request.__func__ is _OWN_REQUEST  # type: ignore[attr-defined]
            asked = None if is_own else self.default_resource_request(config)
            pool, slots = resources.fit_to_reservation(
                pool, settings.trial, self.trial_resources, asked
            )
            if pool.num_workers or not pool.use_gpu:
                # Ray leaves all GPUs visible to an actor that has none.
                os.environ["CUDA_VISIBLE_DEVICES"] = ""

        if self._session is not None and self._can_keep(self._session, settings, pool):
            self._session.pool.configure(pool)
            self._session.begin(settings.plan)
        else:
            self.cleanup()
            self._session = self._new_session(settings, pool, slots)
        self._settings = settings
        if (storage := ray_private.storage_of(self)) is not None:
            self._history = HistoryWriter(storage.filesystem, storage.path, self.trial_id, config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        """Starts another trial on the same replicas. Tune calls it under `reuse_actors=True`."""
        self.setup(copy.deepcopy(new_config))
        return True

    def step(self) -> dict[str, Any]:
        """One iteration. Tune calls it."""
        session, trial = self._live_session(), self._settings.trial
        session.start()
        start = time.perf_counter()
        steps = trial.steps_per_iteration, trial.validation_steps
        result: dict[str, Any] = session.change("iterate", *steps, fatal=True)[0]
        result.update(
            # Without start-up, or schedulers that count time would hold a cold start against it.
            time_this_iter_s=time.perf_counter() - start,
            time_setup_s=session.take_setup_time(),
            restarts=session.restarts,
        )
        if (storage := ray_private.storage_of(self)) is not None:
            # Result.from_path gives a checkpoint the last row that names it.
            result["checkpoint_dir_name"] = storage.next_checkpoint
        if trial.stop_on_divergence and result["diverged"]:
            result["done"] = True
        return result

    def log_result(self, result: dict[str, Any]) -> None:
        """Adds the result to the trial's history. Tune calls it."""
        if self._history is not None:
            self._history.add_result(result)

    def save(self, checkpoint_dir: str | None = None) -> Any:
        """Saves and stores a checkpoint, and adds that to the trial's history. Tune calls it."""
        start = time.perf_counter()
        saved = super().save(checkpoint_dir)
        if self._history is not None and (storage := ray_private.storage_of(self)) is not None:
            self._history.add_checkpoint(storage.last_checkpoint, time.perf_counter() - start)
        return saved

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        """Writes checkpoint.pt. Tune calls it."""
        self._live_session().save(Path(checkpoint_dir, CHECKPOINT_FILE))
        if self._history is not None:
            self._history.mark(checkpoint_dir)

    def load_checkpoint(self, checkpoint: Any) -> None:
        """Goes on from a checkpoint, with this trial's hyperparameters. Tune calls it."""
        self._live_session().load(checkpoint)
        if self._history is not None:
            self._history.restored_from(checkpoint)

    def cleanup(self) -> None:
        """Ends the replicas. Tune calls it."""
        if self._session is not None:
            self._session.close()

    def _live_session(self) -> Session:
        assert self._session is not None, "setup comes first"
        return self._session

    def _can_keep(self, session: Session, settings: Settings, pool: PoolSettings) -> bool:
        old = session.pool.settings
        # What a hook did to a process cannot be undone.
        hooks = {hook and hook.digest for hook in (self._settings.hook, settings.hook)}
        same_shape = (old.num_workers, old.resources) == (pool.num_workers, pool.resources)
        return same_shape and len(hooks) == 1 and not session.is_closed

    def _new_session(
        self, settings: Settings, pool: PoolSettings, slots: list[Slot] | None
    ) -> Session:
        reservation = Reservation(pool)
        if slots is None:
            # Built by hand, outside Tune.
            reservation.check(pool.num_workers)
            slots = reservation.add(pool.num_workers)
        return Session(
            make_pool(self._worker_class, pool, settings.hook, slots),
            settings.plan,
            reservation.release,
        )


_OWN_REQUEST = vars(PoolTrainable)["default_resource_request"].__func__

"""`PyTorchTrainer`: one distributed training, without Tune."""

from __future__ import annotations

import dataclasses
import io
import os
import secrets
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from tune_sgd.errors import SettingsError
from tune_sgd.pool.actors import ActorPool
from tune_sgd.pool.base import Pool
from tune_sgd.pool.front import Front
from tune_sgd.pool.progress import progress_bar
from tune_sgd.pool.shipping import SharedParcel
from tune_sgd.replica import PYTORCH_WORKER
from tune_sgd.settings import Layer, TrialSettings, check_count, check_setting, resolve

if TYPE_CHECKING:
    from tune_sgd.trial.pytorch import PyTorchTrainable

Creator = Callable[..., Any]


class PyTorchTrainer(Front):
    """Trains a model on a pool of replicas. It starts Ray if Ray is not running.

    Args:
        model_creator: `f(config)`, which returns a module or several.
        data_creator: `f(config)`, which returns `train` or `(train, validation)`.
        optimizer_creator: `f(model, config)`, which returns an optimizer or several.
        loss_creator: A loss class, or `f(config)`.
        **settings: Any other setting that is not for trials only.

    Raises:
        SettingsError: A setting cannot be used, or the replicas can never fit this Ray.
        ReplicaError: A creator raised.
    """

    def __init__(
        self,
        model_creator: Creator | None = None,
        data_creator: Creator | None = None,
        optimizer_creator: Creator | None = None,
        loss_creator: Creator | None = None,
        **settings: Any,
    ) -> None:
        for field in dataclasses.fields(TrialSettings):
            if field.name in settings:
                raise SettingsError(
                    f"{field.name}={settings[field.name]!r} is for trials only. Leave it out, or "
                    "pass it to PyTorchTrainer.as_trainable."
                )
        creators = (model_creator, data_creator, optimizer_creator, loss_creator)
        layer = _layer(creators, settings).sealed(SharedParcel)
        super().__init__(PYTORCH_WORKER, resolve(layer, default_seed=secrets.randbits(31)))

    @staticmethod
    def as_trainable(
        model_creator: Creator | None = None,
        data_creator: Creator | None = None,
        optimizer_creator: Creator | None = None,
        loss_creator: Creator | None = None,
        **settings: Any,
    ) -> type[PyTorchTrainable]:
        """A `PyTorchTrainable` with these settings bound. A trial's config overrides them."""
        from tune_sgd.trial.pytorch import PyTorchTrainable

        creators = (model_creator, data_creator, optimizer_creator, loss_creator)
        return PyTorchTrainable._bind(_layer(creators, settings))

    def train(
        self,
        num_steps: int | None = None,
        *,
        max_retries: int | None = None,
        info: Mapping[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Trains on from where the last call stopped: to the epoch's end, or for `num_steps`.

        An error here leaves the ranks in the middle of a step, so it shuts the trainer down.

        Args:
            num_steps: May run across the end of an epoch.
            max_retries: Overrides the setting for this call.
            info: Passed to the operator's hooks.
        """
        retries = check_setting("max_retries", max_retries)
        arguments = _loop_arguments(num_steps, info)
        with progress_bar(self._session.pool, "train"):
            result = self._session.change("train", *arguments, retries=retries, fatal=True)[0]
        setup_s = self._session.take_setup_time()
        return {**result, "time_setup_s": setup_s, "restarts": self._session.restarts}

    def validate(
        self, num_steps: int | None = None, *, info: Mapping[str, Any] | None = None
    ) -> dict[str, Any]:
        """Scores the model on the validation data, or on its first `num_steps` batches."""
        arguments = _loop_arguments(num_steps, info)
        with progress_bar(self._session.pool, "validate"):
            result = self._session.change("validate", *arguments)[0]
        return {**result, "restarts": self._session.restarts}

    def update_scheduler(self, metric: float | None = None) -> None:
        """Steps the schedulers, under `scheduler_step_freq="manual"`."""
        self._session.change("update_scheduler", None if metric is None else float(metric))

    def get_model(self) -> Any:
        """What `model_creator` returns, built here on the CPU, with the trained weights."""
        from tune_sgd import checkpoint

        creator = self._session.plan.open_code()["model_creator"]
        return checkpoint.build_model(creator, *self._session.read("model_recipe")[0])

    def save(self, path: str | os.PathLike[str]) -> str:
        """Writes a checkpoint, whole or not at all, and returns its path."""
        self._session.save(path)
        return os.fspath(path)

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Goes on from a checkpoint, with this trainer's hyperparameters.

        Raises:
            CheckpointError: It cannot be loaded. The trainer is then as it was.
        """
        self._session.load(os.fspath(path))

    def state_dict(self) -> dict[str, Any]:
        """What `save` would write."""
        from tune_sgd import checkpoint

        return checkpoint.read(self._session.read("save", None)[0])

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """As `restore`, from what `state_dict` returned."""
        from tune_sgd import checkpoint

        buffer = io.BytesIO()
        checkpoint.write(state, buffer)
        self._session.load(buffer.getvalue())

    def resize(self, num_workers: int) -> None:
        """Goes on with the same run, at the same global batch, on another number of replicas."""
        count = check_count("num_workers", num_workers, least=0)
        old = self._session.pool
        if count == old.settings.num_workers:
            return
        self._check_room(count)

        def resized(count: int) -> Pool:
            pool = self._session.pool
            least = pool.settings.min_workers
            settings = dataclasses.replace(
                pool.settings, num_workers=count, min_workers=least and min(least, max(count, 1))
            )
            if isinstance(pool, ActorPool) and count > pool.settings.num_workers:
                pool.add(self._reservation.add(count - pool.settings.num_workers))
                pool.configure(settings)
                return pool
            # Ray frees a placement group only as a whole, so shrinking starts anew.
            pool.shutdown()
            self._reservation.release()
            return self._new_pool(settings)

        before = old.settings.num_workers
        self._session.move(lambda: resized(count), back=lambda: resized(before))

    def apply_all_workers(self, fn: Callable[[], Any]) -> list[Any]:
        """Calls `fn()` in every replica, and returns the results by rank."""
        return self._apply("call_function", fn, ())

    def apply_all_operators(self, fn: Callable[[Any], Any]) -> list[Any]:
        """Calls `fn(operator)` in every replica, and returns the results by rank."""
        return self._apply("call_with_operator", fn, ("operator",))


def _layer(creators: tuple[Creator | None, ...], settings: Mapping[str, Any]) -> Layer:
    names = ("model_creator", "data_creator", "optimizer_creator", "loss_creator")
    return Layer.from_keywords({**dict(zip(names, creators, strict=True)), **settings})


def _loop_arguments(num_steps: Any, info: Any) -> tuple[int | None, dict[str, Any]]:
    if info is not None and not isinstance(info, Mapping):
        raise SettingsError(f"info={info!r} cannot be used. Give a dict.")
    return None if num_steps is None else check_count("num_steps", num_steps), dict(info or {})

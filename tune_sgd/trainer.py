"""`PyTorchTrainer`: one distributed training, without Tune."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import os
import pickle
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from tune_sgd.checks import workers
from tune_sgd.checks.findings import refuse
from tune_sgd.checks.rehearser import FailedError
from tune_sgd.checks.running import run_check
from tune_sgd.checks.search import Search
from tune_sgd.errors import SettingsError, warn
from tune_sgd.pool.base_trainer import BaseTrainer
from tune_sgd.pool.launchers.base import Launcher
from tune_sgd.pool.pool import Pool
from tune_sgd.pool.progress import progress_bar
from tune_sgd.runners.operator.settings import Creator, OperatorSettings, TrainerSettings
from tune_sgd.settings.checks import check_count, check_virtual_workers
from tune_sgd.settings.declaration import declarations, function_taking, method_taking
from tune_sgd.settings.groups import TrainingSettings
from tune_sgd.settings.sources import NAMESPACE, SettingsSource

if TYPE_CHECKING:
    from tune_sgd.runners.operator.runner import OperatorRunner
    from tune_sgd.trial.pytorch import PyTorchTrainable

Info = Mapping[str, Any] | None


class PyTorchTrainer(BaseTrainer["OperatorRunner"]):
    """Trains a model on a pool of replicas. It starts Ray if Ray is not running.

    It takes every setting of docs/settings.rst that is not for trials only. The first four are:

    Args:
        model_creator: `f(config)`, which returns a module or several.
        data_creator: `f(config)`, which returns `train` or `(train, validation)`.
        optimizer_creator: `f(model, config)`, which returns an optimizer or several.
        loss_creator: A loss class, or `f(config)`.

    Raises:
        SettingsError: A setting cannot be used, or the replicas can never fit this Ray.
        ReplicaError: A creator raised.

    Example:
        >>> import torch, tune_sgd
        >>> data = torch.utils.data.TensorDataset(torch.randn(100, 4), torch.randn(100, 1))
        >>> creators = lambda config: torch.nn.Linear(4, 1), lambda config: data
        >>> with tune_sgd.PyTorchTrainer(*creators, batch_size=32, num_workers=2) as trainer:
        ...     result = trainer.train()
        ...     path = trainer.save("run.pt")
        >>> result["train_samples"], result["global_step"]
        (100, 4)
        >>> tune_sgd.load_model(path, creators[0])
        Linear(in_features=4, out_features=1, bias=True)
    """

    _is_checked = False

    @method_taking(TrainerSettings)
    def __init__(
        self,
        model_creator: Creator | None = None,
        data_creator: Creator | None = None,
        optimizer_creator: Creator | None = None,
        loss_creator: Creator | None = None,
        **settings: Any,
    ) -> None:
        _refuse_trial_settings(settings)
        creators = (model_creator, data_creator, optimizer_creator, loss_creator)
        source = _source(creators, settings)
        _warn_of_settings_in_config(source)
        super().__init__(OperatorSettings, source)

    @classmethod
    def _of_trial(
        cls, trainable: Any, config: dict[str, Any], settings: dict[str, Any], saved: Path | bytes
    ) -> Self:
        """A trainer that resumes from a trial's checkpoint. `settings` override the trial's."""
        if getattr(trainable, "_settings_class", None) is not OperatorSettings:
            raise SettingsError(
                "best_trainer needs the sweep's trainable from PyTorchTrainer.as_trainable. For a "
                "function or a framework's trainer, use best_model."
            )
        _refuse_trial_settings(settings)
        settings = {"max_workers": None, **settings}
        if "num_workers" in settings:
            settings = {"min_workers": None, **settings}
        bound = SettingsSource(OperatorSettings, trainable._bound.values)
        own = SettingsSource.from_keywords(OperatorSettings, settings)
        trainer = cls.__new__(cls)
        sources = [bound, SettingsSource.from_trial_config(OperatorSettings, config), own]
        trainer._launch(OperatorSettings, sources, replicas_per_machine=1)
        try:
            trainer._session.load(saved)
        except BaseException:
            trainer.shutdown(force=True)
            raise
        return trainer

    @staticmethod
    @function_taking(OperatorSettings)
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
        return PyTorchTrainable._bind(_source(creators, settings))

    def train(
        self, num_steps: int | None = None, *, max_retries: int | None = None, info: Info = None
    ) -> dict[str, Any]:
        """Trains on from where the last call stopped: to the epoch's end, or for `num_steps`.

        An error here leaves the ranks in the middle of a step, so it shuts the trainer down.

        Args:
            num_steps: May run across the end of an epoch.
            max_retries: Overrides the setting for this call.
            info: Passed to the operator's hooks.
        """
        retries = declarations(TrainerSettings)["max_retries"].checked("max_retries", max_retries)
        args = _loop_arguments(num_steps, info)
        self._check_loss(args[1], retries)
        with progress_bar(self._session.pool, "train"):
            result = self._session.change(lambda r: r.loop.train(*args), retries, fatal=True)[0]
        setup_s = self._session.take_setup_time()
        return {**result, "time_setup_s": setup_s, "restarts": self._session.restarts}

    def validate(self, num_steps: int | None = None, *, info: Info = None) -> dict[str, Any]:
        """Scores the model on the validation data, or on its first `num_steps` batches."""
        args = _loop_arguments(num_steps, info)
        with progress_bar(self._session.pool, "validate"):
            result = self._session.change(lambda runner: runner.loop.validate(*args))[0]
        return {**result, "restarts": self._session.restarts}

    def evaluate(self, data: Any, *, info: Info = None) -> dict[str, Any]:
        """Validation's metrics on other data, with the prefix `test_`. It changes nothing.

        Args:
            data: A `Dataset`, `IterableDataset` or `DataLoader`. Every sample counts once.
            info: Passed to the operator's hooks.
        """
        sent = self._launcher_class().serialized.of(data, "data")
        _, given = _loop_arguments(None, info)
        with progress_bar(self._session.pool, "evaluate"):
            return self._session.read(lambda runner: runner.evaluate(sent, given))[0]

    def predict(self, data: Any) -> Any:
        """The outputs of the operator's `predict_batch`, joined in the data's order, on the CPU.

        Args:
            data: A tensor of inputs, or data as for `evaluate`. Targets may be left out. A
                loader's `shuffle` and `drop_last` are ignored.
        """
        from tune_sgd.data.splitting import Cursor
        from tune_sgd.runners.operator import prediction

        sent = self._launcher_class().serialized.of(data, "data")
        outputs: list[Any] = []
        cursor: Cursor | None = Cursor()
        while (start := cursor) is not None:
            replies = self._session.read(lambda r: r.predict(sent, start, prediction.CHUNK_BYTES))
            chunks = [pickle.loads(reply) for reply in replies]
            outputs += prediction.in_order(chunks)
            cursor = chunks[0].cursor
        if not outputs:
            raise SettingsError("The prediction data gave no batch. Give at least one sample.")
        return prediction.joined(outputs)

    def update_scheduler(self, metric: float | None = None) -> None:
        """Steps the schedulers, under `scheduler_step_freq="manual"`."""
        number = None if metric is None else float(metric)
        self._session.change(lambda runner: runner.update_scheduler(number))

    def get_model(self) -> Any:
        """What `model_creator` returns, built here on the CPU, with `inference_model`'s weights."""
        from tune_sgd.checkpoint.models import build_model

        creator = self._session.spec.load_code()["model_creator"]
        return build_model(creator, *self._session.read(lambda runner: runner.model_recipe())[0])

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
        from tune_sgd.checkpoint import file

        return file.read(self._session.as_bytes())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """As `restore`, from what `state_dict` returned."""
        from tune_sgd.checkpoint import file

        buffer = io.BytesIO()
        file.write(state, buffer)
        self._session.load(buffer.getvalue())

    def resize(self, num_workers: int) -> None:
        """Goes on with the same run, at the same global batch, on another number of replicas."""
        count = check_count("num_workers", num_workers, least=0)
        check_virtual_workers(self._session.spec.settings.virtual_workers, count)
        before = self._session.pool.settings
        if count == before.num_workers:
            return
        least = before.min_workers and min(before.min_workers, max(count, 1))
        after = dataclasses.replace(before, num_workers=count, min_workers=least)
        wanted = self._new_launcher(after)

        def start_anew(launcher: Launcher) -> Pool:
            self._session.pool.shutdown()
            return Pool(launcher, self._session.spec)

        def resized() -> Pool:
            # Ray frees a placement group only as a whole, so shrinking starts anew.
            if not 0 < before.num_workers < count:
                return start_anew(wanted)
            self._session.pool.grow_to(count)
            self._session.pool.configure(wanted.settings)
            return self._session.pool

        self._session.move(resized, back=lambda: start_anew(self._new_launcher(before)))

    def _check_loss(self, info: dict[str, Any], retries: int | None) -> None:
        """Before the first training on parts of batches, rehearses a loss of the user's own."""
        session = self._session
        is_split = workers.is_needed(session.spec, session.pool.settings.num_workers)
        if self._is_checked or not is_split or not session.spec.settings.check:
            return

        def step(runner: OperatorRunner) -> dict[str, Any]:
            return runner.loop.train(None, info)

        if not session.read(lambda runner: runner.is_loss_known(), retries)[0]:
            # If the rehearsal raises, training will raise the same.
            with contextlib.suppress(FailedError):
                refuse(run_check(session, ["workers"], Search(), {}, step, retries))
        self._is_checked = True

    def apply_all_workers(self, fn: Callable[[], Any]) -> list[Any]:
        """Calls `fn()` in every replica, and returns the results by rank."""
        return self._apply(lambda runner, code: runner.call_function(code), fn)

    def apply_all_operators(self, fn: Callable[[Any], Any]) -> list[Any]:
        """Calls `fn(operator)` in every replica, and returns the results by rank."""
        return self._apply(lambda runner, code: runner.call_with_operator(code), fn, "operator")


def _source(creators: tuple[Creator | None, ...], settings: Mapping[str, Any]) -> SettingsSource:
    names = ("model_creator", "data_creator", "optimizer_creator", "loss_creator")
    keywords = {**dict(zip(names, creators, strict=True)), **settings}
    return SettingsSource.from_keywords(OperatorSettings, keywords)


def _refuse_trial_settings(settings: Mapping[str, Any]) -> None:
    for name in declarations(OperatorSettings).keys() - declarations(TrainerSettings).keys():
        if name in settings:
            raise SettingsError(
                f"{name}={settings[name]!r} is for trials only. Leave it out, or pass it to "
                "PyTorchTrainer.as_trainable."
            )


def _warn_of_settings_in_config(source: SettingsSource) -> None:
    """Catches a trial's whole config, such as `best_config()`, that was passed as `config`."""
    config = source.values.get("config") or {}
    names = [*declarations(TrainingSettings), NAMESPACE, "config"]
    if ignored := [n for n in names if config.get(n) is not None and n not in source.values]:
        warn(
            f"{ignored} in config reach only your own code here, though a trial takes them as "
            "settings. To apply them, pass them as keywords, or use Experiment.best_trainer."
        )


def _loop_arguments(num_steps: Any, info: Any) -> tuple[int | None, dict[str, Any]]:
    if info is not None and not isinstance(info, Mapping):
        raise SettingsError(f"info={info!r} cannot be used. Give a dict.")
    return None if num_steps is None else check_count("num_steps", num_steps), dict(info or {})

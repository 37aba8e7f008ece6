"""`load_experiment`, and the `Experiment` that it returns."""

from __future__ import annotations

import functools
import os
import posixpath
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from tune_sgd.analysis import comparing, pareto, stored_configs
from tune_sgd.analysis.result_table import Checkpoint, ResultTable, listed
from tune_sgd.analysis.status import status_of
from tune_sgd.errors import CheckpointError, SettingsError, TuneSGDError
from tune_sgd.settings.checks import check_count
from tune_sgd.storage import commands, history
from tune_sgd.storage.folder import Folder
from tune_sgd.storage.history_reader import Attempt
from tune_sgd.utils.files import CHECKPOINT_FILE, COMMAND_FILE

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pyarrow.fs import FileSystem

    from tune_sgd.trainer import PyTorchTrainer
    from tune_sgd.trial.trainable import PoolTrainable

Creator = Callable[[dict[str, Any]], Any]


def load_experiment(source: Any, storage_filesystem: FileSystem | None = None) -> Experiment:
    """Reads a sweep that is finished, running or killed. It needs no Ray, and unpickles nothing.

    Args:
        source: The experiment's path or storage URI, an `ExperimentAnalysis` or a `ResultGrid`.
        storage_filesystem: The `pyarrow.fs.FileSystem` that a path is in, as Tune takes it.
    """
    if hasattr(source, "experiment_path"):
        return Experiment(_folder_of_run(source, storage_filesystem))
    if not isinstance(source, str | os.PathLike):
        raise TuneSGDError(
            f"Cannot load an experiment from a {type(source).__name__}. Give its path, an "
            "ExperimentAnalysis or a ResultGrid."
        )
    return Experiment(Folder(os.fspath(source), storage_filesystem))


def _folder_of_run(run: Any, filesystem: FileSystem | None) -> Folder:
    """An `ExperimentAnalysis` or a `ResultGrid` knows its mode, and which trials are its own."""
    own: dict[str, str | None]
    if hasattr(run, "get_best_result"):
        # Only now, since it imports Ray.
        from tune_sgd.patches.tune.storage import mode_of

        own = {posixpath.basename(each.path): (each.metrics or {}).get("trial_id") for each in run}
        return Folder(run.experiment_path, filesystem or run.filesystem, own, mode_of(run))
    own = {posixpath.basename(each.path): getattr(each, "trial_id", None) for each in run.trials}
    storage = run.trials[0].storage if run.trials else None
    filesystem = filesystem or (storage and storage.storage_filesystem)
    return Folder(run.experiment_path, filesystem, own, run.default_mode)


class Experiment:
    """A sweep as it stood when it was loaded.

    Where `metric` is left out it is the sweep's own, else `val_loss`. Where `mode` is, the
    metric's name decides, if it is plainly a loss or a score.
    """

    def __init__(self, folder: Folder) -> None:
        self._results = ResultTable(folder)
        #: The name of the experiment's folder.
        self.name = folder.name
        #: A row for each reported result, with its own hyperparameters as `config/<name>`.
        self.history = self._results.rows.copy(deep=False)
        #: Gives a trial's last config with its objects. Only `sweep` has those at hand.
        self._whole_config: Callable[[str], Mapping[str, Any]] = lambda trial_id: {}
        #: Whether a command has ended the call of `sweep` that returned it.
        self._was_stopped = False

    def __repr__(self) -> str:
        trials = len(self._results.states)
        return f"<Experiment {self.name}: {trials} trials, {len(self.history)} results>"

    def _repr_html_(self) -> str:
        from tune_sgd.analysis import report

        return report.for_notebook(self._results)

    @functools.cached_property
    def trials(self) -> pd.DataFrame:
        """A row for each trial: its status, errors, last scores and last hyperparameters."""
        return self._results.trials.copy(deep=False)

    def best_config(
        self,
        metric: str | None = None,
        mode: str | None = None,
        *,
        over: str | Sequence[str] | None = None,
    ) -> dict[str, Any]:
        """The config of the best row that has a checkpoint, with the settings that were searched.

        After `confirm`, it is the config that did best there. With `over`, it is the first config
        of `summary`, without those hyperparameters.

        On what `sweep` returned, it has classes and other objects too. An experiment that was
        loaded from a folder leaves those out and has paths as text, and warns of each.
        """
        goal = self._results.goal(metric, mode)
        if over is None:
            row, _, caveat = self._results.best_saved(goal)
            if caveat:
                warnings.warn(caveat, stacklevel=2)
        else:
            row = comparing.summary(self._results, goal, over).index[0]
        attempt = self._results.attempt_of(row)
        config = self._config_of(attempt)
        flat = history.hyperparameters(config)
        lost = {
            name: value for name, value in flat.items() if history.holds(value, history.ObjectName)
        }
        searched = {name: lost[name] for name in lost if f"config/{name}" in self._results.searched}
        for group in filter(None, (searched, {k: lost[k] for k in lost if k not in searched})):
            warnings.warn(
                f"The best config also has {group}, which the history holds only by name. Add "
                f"them from Tune's own config of trial {attempt.trial_id}, or search over strings.",
                stacklevel=2,
            )
        if texts := [name for name, value in flat.items() if history.holds(value, history.Text)]:
            warnings.warn(
                f"The best config has {texts} as text, not as paths or enums.", stacklevel=2
            )
        dropped = set(comparing.names_in(over or ()))
        return stored_configs.without_keys(stored_configs.without_objects(config), dropped)

    def summary(
        self, over: str | Sequence[str], metric: str | None = None, mode: str | None = None
    ) -> pd.DataFrame:
        """For each config, the `mean`, `std` and `count` of its trials' scores, best first.

        Trials that differ only in the hyperparameters `over`, such as "fold", share a config. They
        all count at one `training_iteration`, the one with the best mean. A config that has fewer
        scores than others comes after them.
        """
        table = comparing.summary(self._results, self._results.goal(metric, mode), over)
        return table.reset_index(drop=True)

    def importances(
        self, metric: str | None = None, mode: str | None = None, iteration: int | None = None
    ) -> pd.Series[float]:
        """Each hyperparameter's share of the variance of the scores, by Optuna's fANOVA.

        All trials are compared at one `iteration`: by default the last before any was stopped or
        mutated. A diverged trial counts with the worst score of the others.
        """
        iteration = None if iteration is None else check_count("iteration", iteration)
        return comparing.importances(self._results, self._results.goal(metric, mode), iteration)

    def pareto_front(self, metrics: Mapping[str, str]) -> pd.DataFrame:
        """The rows of `history` that no other beats on all these metrics, best first by the first.

        `metrics` gives each its mode, as in `{"val_accuracy": "max", "config/width": "min"}`.
        """
        return pareto.front(self._results, pareto.goals_of(self._results, metrics))

    def status(self) -> dict[str, Any]:
        """How the sweep stands at this moment, as `tune-sgd status` shows it."""
        return status_of(self._local_folder("status"))

    def stop(self, trial_id: str | None = None) -> None:
        """Ends that trial for good, or else the running call, after the current iteration."""
        print(commands.stop(self._local_folder("stop"), trial_id))

    def add(self, config: Mapping[str, Any], start_from: str | None = None) -> None:
        """Has the sweep run this config next, beyond its count or its budget.

        Args:
            config: Values for some of the space's keys. The others are drawn.
            start_from: A trial whose last checkpoint and other values the new one takes.
        """
        print(commands.add(self._local_folder("add"), config, start_from))

    def confirm(
        self, trainable: Any, top: int = 3, seeds: int = 5, *, progress: bool = True
    ) -> pd.DataFrame:
        """Trains the `top` best configs again, each on the same fresh seeds. See docs/winner.rst.

        `best_config`, the other `best_` methods and the report then follow its winner.

        Returns:
            A row for each config, best first: its `config/` columns, the `mean`, `std` and `count`
            of its scores, whether it is `within_noise` of the first, and the `training_iteration`
            at which it was scored.
        """
        from tune_sgd.analysis import report
        from tune_sgd.sweeps import retraining

        results = self._results
        folder = self._local_folder("confirm")
        counts = check_count("top", top), check_count("seeds", seeds, least=2)
        table = retraining.confirm(results, folder, trainable, *counts, progress)
        results.read_confirmation()
        report.write(results, results.goal(None, None), report.path_in(folder))
        if progress:
            print(report.winner(results, results.goal(None, None)))
        names = [name for name in results.searched if name != "config/seed"]
        return results.rows[names].iloc[table.index].join(table).reset_index(drop=True)

    def refit(self, trainable: Any, **changes: Any) -> Path:
        """Trains the winner from scratch, up to its best iteration. Returns its checkpoint.

        Args:
            trainable: The sweep's own, or one with other data. It needs no validation data.
            changes: Hyperparameters or settings that replace the winner's, such as `fold=None`.
        """
        from tune_sgd.sweeps import retraining

        return retraining.refit(self._results, self._local_folder("refit"), trainable, changes)

    def evaluate(
        self, model_creator: Creator, data: Any, loss: Any = None, **settings: Any
    ) -> dict[str, Any]:
        """Scores `best_model` on other data: `test_loss`, and for classes `test_accuracy`.

        Args:
            data: A `Dataset` or `DataLoader` of `(inputs..., target)`, or of the model's keywords.
            loss: A loss, or its class. Without one, `test_loss` is the model's own if it has one,
                and a regression gets `test_mse`.
            settings: Those of a `PyTorchTrainer`. By default it runs in this process, on the CPU.
        """
        from tune_sgd.runners.operator import scoring

        with self._scorer(model_creator, data, loss, settings) as trainer:
            name = "test_loss"
            if loss is None:
                name = trainer.apply_all_operators(scoring.choose_loss)[0]
            scores = trainer.evaluate(data)
        value = scores.pop("test_loss")
        return {name: value, **scores} if name else scores

    def predict(self, model_creator: Creator, data: Any, **settings: Any) -> Any:
        """The outputs of `best_model`, in the data's order. `data` may be a tensor of inputs."""
        from tune_sgd.runners.operator import scoring

        with self._scorer(model_creator, data, None, settings) as trainer:
            trainer.apply_all_operators(scoring.refuse_to_guess_target)
            return trainer.predict(data)

    def best_trainer(
        self,
        trainable: type[PoolTrainable],
        metric: str | None = None,
        mode: str | None = None,
        **settings: Any,
    ) -> PyTorchTrainer:
        """A `PyTorchTrainer` with the winner's creators, settings, hyperparameters and state.

        Args:
            trainable: The sweep's own, from `PyTorchTrainer.as_trainable`.
            settings: These replace the winner's, such as `num_workers=0`. `config` is laid over
                its hyperparameters.
        """
        from tune_sgd.trainer import PyTorchTrainer

        row, checkpoint = self._best(metric, mode)
        attempt = self._results.attempt_of(row)
        given = {*settings, *(settings.get("config") or ())}
        config = stored_configs.all_but(self._config_of(attempt), given)
        settings.setdefault("seed", int(self._results.rows["seed"].iloc[row]))
        trainer = PyTorchTrainer._of_trial(trainable, config, settings, self._file_of(checkpoint))
        stored_configs.warn_if_changed(self._results, trainable._checksums)
        return trainer

    def best_checkpoint(self, metric: str | None = None, mode: str | None = None) -> Path | str:
        """The folder of the best checkpoint. It warns if a better row had none."""
        _, checkpoint = self._best(metric, mode)
        return self._results.folder.path_of(checkpoint.trial_folder, checkpoint.name)

    def best_folder(self, metric: str | None = None, mode: str | None = None) -> Path | str:
        """The folder of the best trial. A script's files are there, as it left them."""
        _, checkpoint = self._best(metric, mode)
        return self._results.folder.path_of(checkpoint.trial_folder)

    def best_command(self, metric: str | None = None, mode: str | None = None) -> str:
        """For a script: the shell command that repeats the best trial, in the working folder."""
        _, checkpoint = self._best(metric, mode)
        try:
            return self._results.folder.read(checkpoint.trial_folder, COMMAND_FILE).decode()
        except FileNotFoundError:
            raise TuneSGDError("Only a script's trial has a command. Use best_config.") from None

    def best_model(
        self,
        model_creator: Creator,
        metric: str | None = None,
        mode: str | None = None,
        config: Mapping[str, Any] | None = None,
    ) -> Any:
        """The model of `best_checkpoint`, as `load_model` gives it."""
        from tune_sgd.checkpoint.models import model_from

        if hasattr(model_creator, "training"):
            raise SettingsError("model_creator is a model. Give the function that builds one.")
        _, checkpoint = self._best(metric, mode)
        name = self._results.folder.path_of(
            checkpoint.trial_folder, checkpoint.name, CHECKPOINT_FILE
        )
        return model_from(self._file_of(checkpoint), str(name), model_creator, config)

    def _config_of(self, attempt: Attempt) -> dict[str, Any]:
        return stored_configs.with_objects(attempt.config, self._whole_config(attempt.trial_id))

    def lineage(self, trial_id: str) -> pd.DataFrame:
        """The rows of `history` that produced a trial's last weights, oldest first.

        `trial_id` is the chain of donors, and the `config/` columns are the schedule.
        """
        rows = np.flatnonzero(self._results.rows["trial_id"] == trial_id)
        if not len(rows):
            known = self._results.rows["trial_id"].unique()
            raise TuneSGDError(f"No trial {trial_id!r} has results. These have: {listed(known)}.")
        return self._results.ancestry(rows[-1]).reset_index(drop=True)

    def plot_learning_curves(self, metric: str | None = None, mode: str | None = None) -> Figure:
        """Each trial's score by iteration, with a cross where a trial was stopped early."""
        from tune_sgd.analysis import plots

        return plots.learning_curves(self._results, self._results.goal(metric, mode))

    def plot_best_so_far(self, metric: str | None = None, mode: str | None = None) -> Figure:
        """The best score against the iterations that all trials have spent."""
        from tune_sgd.analysis import plots

        return plots.best_so_far(self._results, self._results.goal(metric, mode))

    def plot_hyperparameters(self, metric: str | None = None, mode: str | None = None) -> Figure:
        """Each trial's best score against each hyperparameter, larger the longer it trained."""
        from tune_sgd.analysis import plots

        return plots.hyperparameters(self._results, self._results.goal(metric, mode))

    def plot_schedule(self, trial_id: str | None = None) -> Figure:
        """The hyperparameters along a trial's lineage, by default the best row's."""
        from tune_sgd.analysis import plots

        if trial_id is None:
            best = self._results.winner(self._results.goal(None, None))
            return plots.schedule(self._results, self._results.ancestry(best))
        return plots.schedule(self._results, self.lineage(trial_id))

    def plot_parallel_coordinates(
        self, metric: str | None = None, mode: str | None = None
    ) -> Figure:
        """A line for each trial, through its hyperparameters and its best score."""
        from tune_sgd.analysis import plots

        return plots.parallel_coordinates(self._results, self._results.goal(metric, mode))

    def plot_pareto_front(self, metrics: Mapping[str, str]) -> Figure:
        """All results, and those of `pareto_front`: the first metric against each other one."""
        from tune_sgd.analysis import plots

        return plots.pareto_front(self._results, pareto.goals_of(self._results, metrics))

    def plot_time(self) -> Figure:
        """Where the trials' time went."""
        from tune_sgd.analysis import plots

        return plots.time_spent(self._results.time_spent())

    def plot_workers(self) -> Figure:
        """How many workers and trials were busy over time."""
        from tune_sgd.analysis import plots

        return plots.workers(self._results.workers_in_use())

    def _best(self, metric: str | None, mode: str | None) -> tuple[int, Checkpoint]:
        row, checkpoint, caveat = self._results.best_saved(self._results.goal(metric, mode))
        if checkpoint is None:
            raise CheckpointError(caveat)
        if caveat:
            warnings.warn(caveat, stacklevel=3)
        return row, checkpoint

    def _scorer(
        self, model_creator: Creator, data: Any, loss: Any, settings: Mapping[str, Any]
    ) -> PyTorchTrainer:
        from tune_sgd.runners.operator import scoring
        from tune_sgd.trainer import PyTorchTrainer

        creators = scoring.creators(self.best_model(model_creator), data, loss)
        return PyTorchTrainer(**{"num_workers": 0, **creators, **settings})

    def _local_folder(self, method: str) -> Path:
        folder = self._results.folder.path_of()
        if not isinstance(folder, Path):
            raise SettingsError(f"{method} needs a folder on this machine, but {folder} is a URI.")
        return folder

    def _file_of(self, checkpoint: Checkpoint) -> Path | bytes:
        parts = checkpoint.trial_folder, checkpoint.name, CHECKPOINT_FILE
        path = self._results.folder.path_of(*parts)
        return path if isinstance(path, Path) else self._results.folder.read(*parts)

"""A sweep ends, its winner is the real one, and its folder holds that sweep wherever it is."""

import argparse
import dataclasses
import functools
import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from omegaconf import OmegaConf
from ray import tune

from tests import toys
from tests.toys import PLAIN, assert_close, plain_training
from tests.trial import sweeps
from tune_sgd import (
    PopulationBasedTraining,
    TrainingOperator,
    load_experiment,
    load_model,
    loggers,
)
from tune_sgd.runners.operator.settings import OperatorSettings
from tune_sgd.settings.sources import SettingsSource, resolve

GOAL = {"metric": "val_loss", "mode": "min"}
#: Takes both of the small Ray's CPUs, so that trials run one after another.
ALONE = {"num_workers": 0, "resources_per_worker": {"CPU": 2}, **PLAIN}


def test_synchronous_pbt_goes_on_when_a_diverged_trial_stops(small_ray, tmp_path):
    pbt = PopulationBasedTraining(hyperparam_mutations={"lr": [0.01, 0.02]}, synch=True)
    config = {"lr": tune.grid_search([0.01, 0.02, 1e30])}
    trainable = sweeps.trainable(stop_on_divergence=True, **ALONE)
    analysis = sweeps.run(trainable, tmp_path, 3, config=config, scheduler=pbt, **GOAL)
    assert [trial.last_result["training_iteration"] for trial in analysis.trials] == [3, 3, 1]


def test_the_model_that_met_the_goal_is_the_one_that_is_kept(small_ray, tmp_path):
    class AfterTwoEpochs(tune.Stopper):
        epoch = 0

        def __call__(self, trial_id, result):
            self.epoch = result["epoch"]

        def stop_all(self):
            return self.epoch == 2

    analysis = sweeps.run(sweeps.trainable(**ALONE), tmp_path, stop=AfterTwoEpochs())
    assert_close(
        toys.flat(load_model(analysis.trials[0].checkpoint, toys.mlp)), plain_training(epochs=2)
    )
    assert load_experiment(analysis).history["epoch"].tolist() == [1, 2]


def test_the_winner_follows_the_sweeps_mode_and_not_its_metrics_name(small_ray, tmp_path):
    class Misnamed(TrainingOperator):
        def validate(self, iterator, info):
            return {"accuracy": super().validate(iterator, info)["val_loss"]}

    trainable = sweeps.trainable(training_operator_cls=Misnamed, **ALONE)
    space = {"lr": tune.grid_search([1e-5, 0.05])}
    grid = sweeps.fit(trainable, tmp_path, 1, space, metric="val_accuracy", mode="min")
    for source in (grid, tmp_path / "sweep"):
        assert load_experiment(source).best_config() == {"lr": 0.05}


def test_a_config_comes_back_as_it_went_in_or_with_a_warning(small_ray, tmp_path):
    omegaconf = pytest.importorskip("omegaconf")

    def model(config):
        assert config["class_weight"] == {2: 5.0}
        return toys.mlp({"width": config["net"].widths[0]})

    exact = {
        "class_weight": {2: 5.0},
        "opt": {"lr": np.float32(0.5), "betas": (0.9, np.float64(0.99)), "stages": [{1: {"a"}}]},
        "net": omegaconf.OmegaConf.create({"widths": [3, 4], "last": "${widths[1]}"}),
    }
    config = exact | {"prior": np.arange(3, dtype=np.int8), "folder": Path("a")}
    config["act"] = tune.grid_search([lambda: 1, lambda: 2])
    analysis = sweeps.run(
        sweeps.trainable(model_creator=model, check=False, **ALONE), tmp_path, 1, config=config
    )
    experiment = load_experiment(analysis)
    with pytest.warns(UserWarning, match="best config") as caught:
        best = experiment.best_config()
    assert ["'act'" in str(caught[0].message), "'folder'" in str(caught[1].message)] == [True] * 2
    assert (repr(best.pop("prior")), best.pop("folder")) == (repr(config["prior"]), "a")
    assert best == exact | {"net": {"widths": [3, 4], "last": 4}}
    assert model(best)[0].out_features == experiment.best_model(model)[0].out_features == 3


@dataclasses.dataclass
class Hyperparameters:
    lr: float = 0.25


@pytest.mark.parametrize("config", [argparse.Namespace(lr=0.25), Hyperparameters()])
def test_a_namespace_or_a_dataclass_serves_as_a_config(trainer, config):
    assert trainer(0, config=config).train(1)["lr"] == 0.25


BOUND_GROUP = {"lr": 0.5, "momentum": 0.9, "betas": {"first": 0, "second": 1}}


def spec_for(config, /, **bound):
    trainable = sweeps.trainable(**bound)
    trials = SettingsSource.from_trial_config(OperatorSettings, config)
    return resolve(OperatorSettings, trainable._bound, trials, default_seed=0)


@pytest.mark.parametrize("kind", [dict, OmegaConf.create, lambda g: argparse.Namespace(**g)])
@pytest.mark.parametrize("under", [lambda config: config, lambda config: {"config": config}])
def test_a_searched_group_keeps_the_bound_ones_other_keys(kind, under):
    searched = under({"opt": {"lr": 0.1, "betas": {"first": 2}}, "net": "small"})
    config = spec_for(
        searched, config={"opt": kind(BOUND_GROUP), "net": {"depth": 3}}
    ).load_config()
    opt = {"lr": 0.1, "momentum": 0.9, "betas": {"first": 2, "second": 1}}
    assert config == {"opt": opt, "net": "small"}
    assert kind is dict or config["opt"].momentum == 0.9


@pytest.mark.parametrize(
    ("searched", "merged"),
    [({"drop_last": True}, {"shuffle": False, "drop_last": True}), (None, None)],
)
def test_a_searched_dataloader_config_keeps_the_bound_ones_other_keys(searched, merged):
    code = spec_for({"dataloader_config": searched}, **PLAIN).load_code()
    assert code.get("dataloader_config") == merged


def test_a_newer_setting_at_the_top_of_a_config_gets_a_warning():
    with pytest.warns(UserWarning, match="'validation_samples' is taken for a hyper.*'tune_sgd'"):
        sweeps.trainable().default_resource_request({"validation_samples": 5})


def test_a_rerun_in_the_same_trial_folder_shows_only_itself(small_ray, tmp_path):
    options = {"trial_dirname_creator": lambda _: "only", "callbacks": loggers()}
    first, second, third = (
        sweeps.run(sweeps.trainable(**ALONE), tmp_path, 2, config={"lr": lr}, **options)
        for lr in ("fails", 0.05, 0.001)
    )
    assert sweeps.errors(first) != [None]
    for source, lr in ((tmp_path / "sweep", 0.001), (third, 0.001), (second, 0.05)):
        experiment = load_experiment(source)
        assert experiment.history["config/lr"].tolist() == [lr] * 2
        assert experiment.trials["error"].isna().all()
    assert pd.read_csv(tmp_path / "sweep" / "only" / "progress.csv")["lr"].tolist() == [0.001] * 2


def read_from(folder, config):
    assert os.path.isdir(folder)
    return toys.regression_data(config)


def test_a_relative_path_means_the_same_with_and_without_workers(small_ray, tmp_path):
    trainable = sweeps.trainable(data_creator=functools.partial(read_from, "tests/trial"))
    config = {"num_workers": tune.grid_search([0, 0, 1])}
    analysis = sweeps.run(trainable, tmp_path, 1, config=config, max_concurrent_trials=1)
    assert sweeps.errors(analysis) == [None] * 3


@pytest.mark.slow
def test_a_pbt_sweep_is_restored_after_it_and_its_data_have_moved(small_ray, tmp_path):
    class Breaking(TrainingOperator):
        def train_epoch(self, iterator, info):
            assert self.epoch < 2 or (tmp_path / "new data").exists()
            return super().train_epoch(iterator, info)

    def trainable(folder):
        data = functools.partial(read_from, str(tmp_path / folder))
        return sweeps.trainable(data_creator=data, training_operator_cls=Breaking, **ALONE)

    (tmp_path / "data").mkdir()
    pbt = PopulationBasedTraining(perturbation_interval=2, custom_explore_fn=dict, synch=True)
    space = {"lr": tune.grid_search([1e-5, 0.05])}
    assert sweeps.fit(trainable("data"), tmp_path, 3, space, scheduler=pbt, **GOAL).num_errors == 2

    (tmp_path / "data").rename(tmp_path / "new data")
    moved = shutil.move(tmp_path / "sweep", tmp_path / "elsewhere" / "renamed")
    with pytest.warns(UserWarning, match="differ from those that the sweep began with"):
        results = tune.Tuner.restore(str(moved), trainable("new data"), resume_errored=True).fit()
    assert not results.errors
    for result in results:
        assert_close(toys.flat(load_model(result.checkpoint, toys.mlp)), plain_training(epochs=3))

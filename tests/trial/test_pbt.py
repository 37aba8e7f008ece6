import json
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ray import tune
from ray.tune import schedulers

from tests import toys
from tests.conftest import ROOT, wait_until
from tests.toys import PLAIN, REGRESSION, assert_close
from tests.trial import sweeps
from tune_sgd import (
    PopulationBasedTraining,
    PyTorchTrainable,
    TrainingOperator,
    load_experiment,
    load_model,
)
from tune_sgd.trial.pbt import _confined

pytestmark = pytest.mark.slow

GOAL = {"metric": "val_loss", "mode": "min"}


@pytest.fixture(autouse=True)
def _seeded():
    random.seed(0)
    np.random.seed(0)


class Witness(TrainingOperator):
    """Reports the rate that the weights really moved at, and where it runs."""

    def train_batch(self, batch, batch_info):
        bias = self.model[3].bias
        before = bias.detach().double().clone()
        metrics = super().train_batch(batch, batch_info)
        moved = self.optimizer.state[bias]["momentum_buffer"]
        return metrics | {
            "moved": (before - bias).abs(),
            "pushed": moved.abs(),
            "width": self.model[0].out_features,
            f"pid_{self.world_rank}": str(os.getpid()),
        }


def rows_of(analysis):
    return [row for frame in analysis.trial_dataframes.values() for row in frame.to_dict("records")]


def exploits(tmp_path):
    return (tmp_path / "sweep" / "pbt_global.txt").read_text().splitlines()


def test_stock_pbt_with_everything_in_the_config(small_ray, tmp_path):
    """One trial fits at a time, so every interval is a pause."""
    pbt = schedulers.PopulationBasedTraining(
        "training_iteration",
        perturbation_interval=2,
        hyperparam_mutations={"lr": tune.loguniform(0.01, 0.05), "batch_size": [6, 7, 9]},
    )
    config = REGRESSION | {
        "training_operator_cls": Witness,
        "num_workers": 2,
        "coordinator_cpus": 0,
    }
    config |= {
        "lr": tune.grid_search([1e30, 1e-3, 0.03, 0.02]),
        "width": tune.sample_from(lambda c: 3 if c["lr"] == 1e30 else 8),
        "steps_per_iteration": 5,
    }
    # Without resampling, a clone of a clone of lr 1e30 could only diverge again.
    analysis = sweeps.run(PyTorchTrainable, tmp_path, 10, config=config, scheduler=pbt, **GOAL)

    assert sweeps.errors(analysis) == [None] * 4
    assert exploits(tmp_path)
    wild = analysis.trial_dataframes[analysis.trials[0].trial_id]
    assert (wild["diverged"].iloc[0], wild["diverged"].iloc[-1]) == (True, False)
    assert wild["train_width"].iloc[-1] == 8
    assert not analysis.best_result["diverged"]
    for row in rows_of(analysis):
        assert (row["lr"], row["batch_size"]) == (row["config/lr"], row["config/batch_size"])
        if not row["diverged"]:
            assert row["train_moved"] / row["train_pushed"] == pytest.approx(row["lr"], rel=1e-2)
            assert row["train_width"] == row["config/width"]
    for trial in analysis.trials:
        model = load_model(trial.checkpoint, toys.mlp)
        inputs, target = toys.regression_data({})[1].tensors
        loss = torch.nn.functional.mse_loss(model(inputs), target).item()
        assert loss == pytest.approx(trial.last_result["val_loss"], abs=1e-6)


def test_sharded_trials_pause_and_exploit_as_whole_ones_do(big_ray, tmp_path):
    def scores(strategy):
        random.seed(0)
        np.random.seed(0)
        mutations = {"lr": tune.loguniform(0.01, 0.05)}
        pbt = PopulationBasedTraining(hyperparam_mutations=mutations, synch=True)
        trainable = sweeps.trainable(strategy=strategy, num_workers=2, coordinator_cpus=7)
        options = {"config": {"lr": tune.grid_search([1e-4, 0.02])}, "scheduler": pbt, **GOAL}
        analysis = sweeps.run(trainable, tmp_path / strategy, 3, **options)
        assert exploits(tmp_path / strategy)
        return [row[key] for row in rows_of(analysis) for key in ("lr", "val_loss")]

    assert scores("fsdp") == pytest.approx(scores("ddp"), rel=1e-4)


def test_stock_synchronous_pbt_and_its_replay(small_ray, tmp_path):
    pbt = schedulers.PopulationBasedTraining(
        "training_iteration",
        perturbation_interval=2,
        hyperparam_mutations={"lr": tune.loguniform(0.01, 0.05)},
        quantile_fraction=0.5,
        synch=True,
    )
    trainable = sweeps.trainable(
        num_workers=0, resources_per_worker={"CPU": 2}, steps_per_iteration=3, **PLAIN
    )
    space = {"lr": tune.grid_search([1e-4, 0.02])}
    results = sweeps.fit(trainable, tmp_path, 5, space, scheduler=pbt, **GOAL)
    assert not results.errors
    assert len(exploits(tmp_path)) == 2

    clone = results[0]
    policy = tmp_path / "sweep" / f"pbt_policy_{clone.metrics['trial_id']}.txt"
    replay = schedulers.PopulationBasedTrainingReplay(str(policy))
    every_time = {"checkpoint_config": tune.CheckpointConfig(checkpoint_frequency=1)}
    (again,) = sweeps.fit(trainable, tmp_path / "replay", 5, {}, every_time, scheduler=replay)
    assert again.metrics_dataframe["lr"].nunique() > 1
    assert toys.scores(again.metrics) == toys.scores(clone.metrics)


@pytest.mark.parametrize(("synch", "cpus"), [(False, 3), (False, 9), (True, 3), (True, 9)])
def test_replicas_stay_warm_through_every_exploit(big_ray, tmp_path, recwarn, synch, cpus):
    """Of 9 CPUs, a trial takes 3, so that all three trials fit, or 9, so that one does."""
    pbt = PopulationBasedTraining(
        hyperparam_mutations={"momentum": tune.uniform(0.8, 0.9)},
        quantile_fraction=0.5,
        synch=synch,
    )
    trainable = sweeps.trainable(training_operator_cls=Witness, coordinator_cpus=cpus - 1)
    config = {"lr": tune.grid_search([1e-4, 1e-3, 1e-2])}

    def enough(trial_id, result):
        # Not a count of iterations, which one trial could finish before the others have started.
        return pbt._num_perturbations >= 10

    analysis = sweeps.run(
        trainable, tmp_path, config=config, scheduler=pbt, stop=enough, reuse_actors=False, **GOAL
    )
    assert not [each for each in recwarn if "reuse_actors" in str(each.message)]
    assert sweeps.errors(analysis) == [None] * 3
    assert len(exploits(tmp_path)) >= 10
    rows = rows_of(analysis)
    assert len({row["train_pid_0"] for row in rows}) <= 9 // cpus
    assert all(0.8 <= row["momentum"] <= 0.9 for row in rows)


@pytest.mark.parametrize("kind", [PopulationBasedTraining, schedulers.PopulationBasedTraining])
def test_num_workers_mutates_with_its_reservation_or_yields_to_it(small_ray, tmp_path, kind):
    pbt = kind(
        "training_iteration",
        perturbation_interval=1,
        custom_explore_fn=lambda config: config | {"num_workers": 2},
        quantile_fraction=0.5,
        synch=True,
    )
    config = {"lr": tune.grid_search([1e-4, 0.05]), "num_workers": 1}
    trainable = sweeps.trainable(coordinator_cpus=0, **PLAIN)
    analysis = sweeps.run(trainable, tmp_path, 2, config=config, scheduler=pbt, **GOAL)
    clone = analysis.trials[0]
    expected = 2 if kind is PopulationBasedTraining else 1
    assert (
        clone.last_result["num_workers"] == len(clone.placement_group_factory.bundles) == expected
    )
    assert_close(toys.flat(load_model(clone.checkpoint, toys.mlp)), toys.plain_training(epochs=2))


@given(st.floats(-1e3, 1e3))
def test_a_mutation_is_confined_to_its_space(value):
    spaces = {
        "a": tune.uniform(0.1, 0.9),
        "b": {"c": tune.randint(1, 5)},
        "d": tune.qrandint(8, 64, 8),
    }
    config = _confined(
        {"a": value, "b": {"c": round(value)}, "d": round(value), "e": value}, spaces
    )
    assert config["a"] == np.clip(value, 0.1, 0.9)
    assert config["b"] == {"c": np.clip(round(value), 1, 4)}
    assert config["d"] in range(8, 65, 8)
    assert abs(config["d"] - np.clip(round(value), 8, 64)) <= 4
    assert config["e"] == value


def test_a_choice_is_moved_along_and_not_multiplied():
    pbt = PopulationBasedTraining(hyperparam_mutations={"width": tune.choice([16, 32, 64])})
    donor = type("Trial", (), {"config": {"width": 32}})
    assert {pbt._get_new_config(None, donor)[0]["width"] for _ in range(50)} == {16, 32, 64}


@pytest.mark.release
def test_a_killed_sweep_is_finished_with_its_mutations(no_ray, tmp_path):
    script = [sys.executable, "-m", "tests.trial.killed_sweep", str(tmp_path)]
    environment = os.environ | {"TUNE_GLOBAL_CHECKPOINT_S": "0"}
    with subprocess.Popen([*script, "start"], cwd=ROOT, env=environment) as driver:
        try:
            assert wait_until((tmp_path / "stalled").exists, limit_s=120)
            assert wait_until(lambda: "0.0123" in "".join(_stored(tmp_path, "experiment_state*")))
        finally:
            family = psutil.Process(driver.pid).children(recursive=True)
            driver.kill()
            for process in family:
                _kill(process)
    assert driver.returncode == -signal.SIGKILL
    killed = load_experiment(tmp_path / "sweep").history
    clone = killed.loc[killed["config/lr"] != 0.05]
    assert clone["training_iteration"].tolist() == [1, 2, 3, 4, 5]

    subprocess.run([*script, "restore"], cwd=ROOT, check=True)
    trials = [
        [json.loads(line) for line in t.splitlines()] for t in _stored(tmp_path, "*/result.json")
    ]
    assert [rows[-1]["training_iteration"] for rows in trials] == [6, 6]
    history = load_experiment(tmp_path / "sweep").history
    assert history.groupby("trial_id")["training_iteration"].last().tolist() == [6, 6]
    assert not history.duplicated(["trial_id", "training_iteration", "pid"]).any()
    (clone,) = [rows for rows in trials if rows[0]["lr"] == 1e-5]
    assert {row["lr"] for row in clone if row["training_iteration"] > 4} == {0.0123}


def _stored(tmp_path, pattern):
    return [Path(file).read_text() for file in (tmp_path / "sweep").glob(pattern)]


def _kill(process):
    try:
        process.kill()
    except psutil.NoSuchProcess:
        return

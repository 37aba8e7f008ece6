"""Functions under real Tune."""

import os
import subprocess
import sys

import pytest
import torch
from ray import tune
from torch.utils.data import DataLoader

import tune_sgd
from tests import toys
from tests.function import scripts
from tests.trial import sweeps

TWO = {"num_workers": 2, "coordinator_cpus": 0, "seed": 7, "timeout_s": 60}


def test_asha_on_warm_replicas_and_the_study_afterwards(small_ray, tmp_path):
    def train(config, trial):
        assert (config["num_workers"], config["seed"], config["extra"]) == (0, "mine", 5)
        model, optimizer, loader, validation = scripts.parts(config, trial)
        try:
            for epoch in trial.epochs():
                if epoch == 6:
                    break
                scripts.one_epoch(model, optimizer, loader)
                trial.report(epoch=epoch + 1)
                if epoch % 2:
                    trial.report(**scripts.evaluate(model, validation), process=str(os.getpid()))
        finally:
            (trial.folder / f"finally {trial.world_rank}").touch()

    analysis = sweeps.run(
        tune.with_parameters(tune_sgd.as_trainable(train, **TWO), extra=5),
        tmp_path,
        config={"lr": tune.grid_search([0.1, 1e-4, 1e-5]), "num_workers": 0, "seed": "mine"},
        scheduler=tune.schedulers.ASHAScheduler(reduction_factor=2),
        metric="val_loss",
        mode="min",
        max_concurrent_trials=1,
    )

    assert sweeps.errors(analysis) == [None] * 3
    experiment = tune_sgd.load_experiment(analysis)
    history = experiment.history
    assert history["epoch"].tolist() == [2, 4, 6, 2, 2]
    assert (history["process"].nunique(), set(history["num_workers"])) == (1, {2})
    assert len(list(tmp_path.glob("sweep/*/finally *"))) == 6
    model = toys.initial(toys.classifier)
    optimizer = toys.sgd(model, {"lr": 0.1})
    for _ in range(6):
        scripts.one_epoch(model, optimizer, DataLoader(toys.points(42, classes=3), 8))
    toys.assert_close(toys.flat(experiment.best_model(toys.classifier)), model)
    assert experiment.best_config()["seed"] == "mine"
    command = [sys.executable, "-m", "tune_sgd", "report", tmp_path / "sweep"]
    subprocess.run(command, check=True)
    assert "val_loss" in (tmp_path / "sweep" / "report.html").read_text()


def test_pbt_equals_a_plain_loop_under_the_winners_schedule(small_ray, tmp_path):
    space = {"lr": tune.loguniform(0.01, 0.1), "batch_size": [4, 7, 8]}
    analysis = sweeps.run(
        tune_sgd.as_trainable(scripts.ordinary, **TWO),
        tmp_path,
        config={"lr": tune.grid_search([0.01, 0.1]), "batch_size": 8},
        scheduler=tune_sgd.PopulationBasedTraining(hyperparam_mutations=space, synch=True),
        metric="val_loss",
        mode="min",
    )

    assert sweeps.errors(analysis) == [None] * 2
    experiment = tune_sgd.load_experiment(analysis)
    assert len(experiment.history[["config/lr", "config/batch_size"]].drop_duplicates()) > 2
    for trial in analysis.trials:
        rows = experiment.lineage(trial.trial_id)
        assert rows["epoch"].tolist() == [1, 2, 3, 4]
        model = toys.initial(toys.classifier)
        optimizer = toys.sgd(model, {})
        factors = (1 + torch.cos(torch.arange(4) * torch.pi / 4)) / 2
        for rate, size in zip(
            rows["config/lr"] * factors.numpy(), rows["config/batch_size"], strict=True
        ):
            optimizer.param_groups[0]["lr"] = rate
            scripts.one_epoch(model, optimizer, DataLoader(toys.points(42, classes=3), size))
        toys.assert_close(toys.flat(tune_sgd.load_model(trial.checkpoint, toys.classifier)), model)


def test_tuner_restore_goes_on_inside_an_epoch(small_ray, tmp_path, trials):
    def train(config, trial):
        model, optimizer, loader, validation = scripts.parts(config, trial)
        for _ in trial.epochs(2):
            for batch in loader:
                assert trial.global_step < 9 or (tmp_path / "mended").exists()
                scripts.one_epoch(model, optimizer, [batch])
                if trial.global_step % 4 == 3:
                    trial.report(**scripts.evaluate(model, validation))

    trainable = tune_sgd.as_trainable(train, **TWO)
    options = {"checkpoint_config": tune.CheckpointConfig(checkpoint_frequency=1)}
    assert sweeps.fit(trainable, tmp_path, 9, {"random": True}, options).errors
    (tmp_path / "mended").touch()
    (result,) = tune.Tuner.restore(str(tmp_path / "sweep"), trainable, resume_errored=True).fit()

    unbroken = trials.of(train, random=True).rows()
    history = tune_sgd.load_experiment(tmp_path / "sweep").history
    assert history["val_loss"].tolist() == pytest.approx([row["val_loss"] for row in unbroken])
    restored = tune_sgd.load_model(result.checkpoint, scripts.classifier)
    assert torch.equal(toys.flat(restored), trials.weights())

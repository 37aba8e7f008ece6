"""`sweep` under real Tune."""

import logging
import os
import signal
import subprocess
import sys
import time

import pandas as pd
import pytest
import torch
from ray import tune
from ray.tune.search import BasicVariantGenerator
from ray.tune.search.optuna import OptunaSearch
from torch import nn

import tune_sgd
from tests import toys
from tests.conftest import ROOT
from tests.function import scripts
from tests.sweeps import killed
from tests.trial import sweeps
from tune_sgd import SettingsError, TuneSGDError, sweep
from tune_sgd.storage.commands import AddConfig, StopSweep, StopTrial
from tune_sgd.sweeps import front
from tune_sgd.sweeps.study import Study

RATES = {"lr": tune.loguniform(1e-3, 0.3)}


def rows(experiment):
    return experiment.history[["trial_id", "training_iteration", "config/lr", "seed", "val_loss"]]


def files(path):
    return {each: each.read_bytes() for each in path.rglob("*") if each.is_file()}


def counting(config, trial):
    """Its best result is its third."""
    for epoch in trial.epochs(config.get("epochs")):
        if config["lr"] in config.get("fails", ()):
            raise ValueError(f"no such rate: {config['lr']}")
        time.sleep(config.get("epoch_s", 0))
        trial.report(val_loss=config["lr"] + abs(epoch - 2))


def quick(train=counting):
    return tune_sgd.as_trainable(train, num_workers=0)


def test_the_defaults_and_the_winner_afterwards(small_ray, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    trainable = sweeps.trainable(num_workers=2, dataloader_config=toys.IN_ORDER)
    space = {
        "lr": tune.grid_search([0.05, 1e-4, 1e6]),
        "max_grad_norm": tune.choice([None]),
        "batch_size": 6,
    }
    space |= {"tune_sgd": {"validation_samples": 7}, "config": {"kind": nn.Tanh}}
    call = {"path": "a b/[1]", "metric": "val_loss", "max_iterations": 3, "scheduler": "asha"}
    experiment = sweep(trainable, space, **call)

    assert isinstance(experiment, tune_sgd.Experiment)
    assert experiment.trials["training_iteration"].tolist() == [3, 1, 1]
    assert experiment.history["pid"].nunique() == 1
    printed = capsys.readouterr()
    assert printed.out.startswith("Best val_loss")
    assert "lr=0.05" in printed.out
    assert f"Report: {tmp_path}/a b/[1]/report.html" in printed.out
    assert [line[:5] for line in printed.err.splitlines() if "best val_loss" in line] == [
        f"[{done}/3]" for done in (1, 2, 3)
    ]
    assert len(list(tmp_path.glob("*/*/*/progress.csv"))) == 3
    best = int(experiment.history["val_loss"].idxmin()) + 1
    with experiment.best_trainer(trainable, num_workers=0) as trainer:
        expected = toys.plain_training(epochs=best)
        toys.assert_close(trainer, expected)
        inputs = toys.points(5).tensors[0]
        torch.testing.assert_close(trainer.predict(inputs), expected(inputs).detach())
        assert trainer.apply_all_operators(lambda op: op.config["kind"]) == [nn.Tanh]
        trainer.train()
        toys.assert_close(trainer, toys.plain_training(epochs=best + 1))
    other = sweeps.trainable(dataloader_config=toys.IN_ORDER, model_creator=lambda c: toys.mlp(c))
    with pytest.warns(UserWarning, match="model_creator changed since the sweep"):
        experiment.best_trainer(other, num_workers=0).shutdown()
    with pytest.raises(SettingsError, match=r"config=\{'kind': ...\}"):
        tune_sgd.load_experiment("a b/[1]").best_trainer(trainable)


@pytest.mark.release
def test_killed_twice_and_extended_equals_unbroken(small_ray, tmp_path):
    for results in (3, 4):
        command = [sys.executable, "-m", "tests.sweeps.killed", tmp_path / "broken", str(results)]
        assert subprocess.run(command, cwd=ROOT, check=False).returncode == -signal.SIGKILL
    assert len(tune_sgd.load_experiment(tmp_path / "broken").history) == 6
    killed.run(tmp_path / "broken", num_samples=5, max_iterations=4)
    killed.run(tmp_path / "broken", num_samples=9, max_iterations=4)
    broken = killed.run(tmp_path / "broken", num_samples=9, max_iterations=6)
    unbroken = killed.run(tmp_path / "unbroken", num_samples=9, max_iterations=6)

    pd.testing.assert_frame_equal(rows(broken), rows(unbroken))
    assert {1, 6} <= set(broken.trials["training_iteration"])
    assert broken.best_config() == unbroken.best_config()
    assert torch.equal(*(toys.flat(each.best_model(toys.mlp)) for each in (broken, unbroken)))


@pytest.mark.slow
@pytest.mark.parametrize("iteration", [1, 3])
def test_a_coordinator_that_dies_in_a_save_doubles_no_row(small_ray, tmp_path, iteration):
    class Mortal(quick()):
        def save_checkpoint(self, folder):
            if self.iteration == iteration and not (proof := tmp_path / "killed").exists():
                proof.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            super().save_checkpoint(folder)

    call = {"path": tmp_path / "sweep", "metric": "val_loss", "max_failures": 1}
    experiment = sweep(Mortal, {"lr": 0.1}, max_iterations=4, **call)
    assert (tmp_path / "killed").exists()
    assert experiment.history["training_iteration"].tolist() == [1, 2, 3, 4]
    assert len(experiment.lineage(experiment.trials["trial_id"][0])) == 4


@pytest.mark.slow
def test_what_is_kept_and_what_a_second_call_does(small_ray, tmp_path, capsys):
    def kept():
        return sorted(f"{p.parent.name[-1]}:{p.name[-1]}" for p in tmp_path.glob("*/checkpoint_*"))

    space = {"lr": tune.grid_search([0.2, 0.1]), "epochs": 6}
    call = {"path": tmp_path, "metric": "val_loss", "keep": 1}
    first = sweep(quick(), space, max_iterations=4, **call)
    assert kept() == ["0:3", "1:2", "1:3"]
    assert "nothing was trained" not in capsys.readouterr().err

    before = files(tmp_path)
    pd.testing.assert_frame_equal(
        sweep(quick(), space, max_iterations=4, **call).history, first.history
    )
    assert "nothing was trained" in capsys.readouterr().err

    def mended(config, trial):
        counting(config, trial)

    for trainable, changes, message in [
        (
            quick(),
            {"space": space | {"new": 1}, "force_resume": True},
            "new was absent, and is now 1",
        ),
        (quick(), {"metric": "val_error"}, "metric was val_loss, and is now val_error"),
        (quick(), {"mode": "max"}, "mode was min"),
        (quick(mended), {}, "train changed.*force_resume=True"),
    ]:
        with pytest.raises(SettingsError, match=message):
            sweep(trainable, **{"space": space, **call, **changes})
    assert files(tmp_path) == before

    last = sweep(quick(mended), space, force_resume=True, **call)
    assert last.history["training_iteration"].tolist() == [1, 2, 3, 4, 5, 6] * 2
    assert kept() == ["1:2"]


def test_a_sweep_whose_data_file_has_changed_says_so(small_ray, tmp_path):
    data = tmp_path / "rows.txt"

    def train(config, trial):
        rows = trial.prepare_eval(torch.utils.data.DataLoader([float(data.read_text())]))
        for _ in trial.epochs():
            trial.report(val_loss=next(iter(rows)).item())

    call = {"path": tmp_path / "sweep", "metric": "val_loss", "progress": False}
    data.write_text("1")
    sweep(quick(train), max_iterations=1, **call)
    data.write_text("2")
    with pytest.raises(SettingsError, match=r"rows.txt changed.*force_resume=True"):
        sweep(quick(train), max_iterations=1, **call)
    sweep(quick(train), max_iterations=2, force_resume=True, **call)
    assert sweep(quick(train), max_iterations=2, **call).history["val_loss"].tolist() == [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["optuna", "generator"])
def test_an_extended_search_goes_on_as_an_unbroken_one(small_ray, tmp_path, kind):
    import optuna

    def run(name, num_samples):
        search = OptunaSearch(sampler=optuna.samplers.TPESampler(n_startup_trials=3, seed=0))
        if kind == "generator":
            search = BasicVariantGenerator([{"lr": 0.25}], random_state=0)
        options = {"num_samples": num_samples, "search": search, "max_concurrent_trials": 1}
        call = {"path": tmp_path / name, "metric": "val_loss", "max_iterations": 2, "seed": 1}
        return sweep(quick(), RATES, **options, **call)

    run("extended", 4)
    extended = run("extended", 7)
    pd.testing.assert_frame_equal(rows(extended), rows(run("unbroken", 7)))
    assert extended.trials["config/lr"].nunique() == 7


def test_an_error_is_shown_once_and_raised_if_all_fail(small_ray, tmp_path, capsys):
    space = {"lr": tune.grid_search([1, 2, 3]), "epochs": 1}
    call = {"path": tmp_path, "metric": "val_loss", "max_concurrent_trials": 1}
    with pytest.raises(tune_sgd.ReplicaError, match="ValueError: no such rate: 1"):
        sweep(quick(), space | {"lr": 1, "fails": [1]}, **call)
    capsys.readouterr()

    experiment = sweep(quick(), space | {"fails": [1, 2]}, **call)
    assert experiment.trials["status"].tolist() == ["ERROR", "ERROR", "TERMINATED"]
    assert "no such rate: 2" in experiment.trials["error"][1]
    printed = capsys.readouterr()
    assert (printed.err.count("Traceback"), printed.err.count("1 more failed")) == (1, 1)
    assert "2 of 3 trials failed" in printed.out
    assert "no such rate: 2" in (tmp_path / "report.html").read_text()


def test_a_bad_setting_is_raised_as_it_is(small_ray, tmp_path):
    call = {"path": tmp_path, "metric": "val_loss", "max_iterations": 1}
    with pytest.raises(SettingsError, match=r"^batch_size=1\.5 cannot be used"):
        sweep(sweeps.trainable(num_workers=0), {"batch_size": 1.5}, **call)


def test_a_larger_max_t_trains_on(small_ray, tmp_path):
    call = {"space": RATES, "path": tmp_path, "metric": "val_loss"}
    sweep(quick(), scheduler=tune.schedulers.ASHAScheduler(max_t=2), **call)
    longer = tune.schedulers.ASHAScheduler(max_t=3)
    with pytest.warns(UserWarning, match="max_t=3, before max_iterations"):
        assert len(sweep(quick(), scheduler=longer, max_iterations=5, **call).history) == 3


def test_a_misspelt_metric_ends_the_sweep_at_its_first_result(small_ray, tmp_path):
    operator = sweeps.trainable(num_workers=0, training_operator_cls=tune_sgd.TrainingOperator)
    call = {"path": tmp_path, "mode": "min", "max_iterations": 2, "max_concurrent_trials": 1}
    for trainable, space in [(operator, RATES), (quick(), RATES | {"epochs": 2})]:
        with pytest.raises(SettingsError, match=r"no metric 'val_los'. Did you mean 'val_loss'"):
            sweep(trainable, space, metric="val_los", num_samples=9, **call)
        assert len(tune_sgd.load_experiment(tmp_path).history) == 1
    with pytest.raises(SettingsError, match=r"\['val_los'\].*\['val_loss'\]"):
        sweep(quick(), RATES, metric="val_los", num_samples=9, **call)
    assert len(sweep(quick(), RATES, metric="val_loss", **call).history) == 2


@pytest.mark.slow
def test_ctrl_c_and_a_time_budget_leave_a_sweep_that_goes_on(
    small_ray, tmp_path, caplog, monkeypatch
):
    class Interrupt(tune.Callback):
        def on_trial_result(self, result, **_):
            if result["training_iteration"] == 2:
                with pytest.raises(TuneSGDError, match="Another sweep is running"):
                    sweep(quick(), **call)
                os.kill(os.getpid(), signal.SIGINT)

    # Slow epochs, so that the budget ends in the middle of one.
    call = {"space": RATES | {"epoch_s": 0.4}, "path": tmp_path, "metric": "val_loss"}
    with pytest.raises(KeyboardInterrupt):
        sweep(quick(), callbacks=[Interrupt()], **call)
    monkeypatch.setattr(logging.getLogger("ray"), "handlers", [caplog.handler])
    reached = len(sweep(quick(), time_budget_s=2, **call).history)
    assert "Reached timeout" not in caplog.text
    history = sweep(quick(), max_iterations=reached + 2, **call).history
    for name in ("training_iteration", "epoch"):
        assert history[name].tolist() == list(range(1, reached + 3))


@pytest.mark.slow
@pytest.mark.parametrize("synch", [True, False])
def test_pbt_keeps_what_it_needs_and_trains_on_with_its_mutations(small_ray, tmp_path, synch):
    def run(iterations):
        options = {"perturbation_interval": 2, "quantile_fraction": 0.5, "synch": synch}
        pbt = tune_sgd.PopulationBasedTraining(hyperparam_mutations=RATES, **options)
        call = {"path": tmp_path, "metric": "val_loss", "keep": 1, "max_iterations": iterations}
        space = {"lr": tune.grid_search([1e-3, 0.05]), "batch_size": 6}
        trainable = sweeps.trainable(
            num_workers=0, dataloader_config=toys.IN_ORDER, resources_per_worker={"CPU": 2}
        )
        return sweep(trainable, space, scheduler=pbt, **call)

    assert run(5).history["config/lr"].nunique() > 2
    experiment = run(7)
    assert experiment.trials["status"].tolist() == ["TERMINATED"] * 2
    assert len(list(tmp_path.glob("*/checkpoint_*"))) <= 3
    for trial_id in experiment.trials["trial_id"]:
        lineage, model = experiment.lineage(trial_id), toys.initial()
        assert lineage["training_iteration"].tolist() == list(range(1, 8))
        optimizer = toys.sgd(model, {})
        for rate in lineage["config/lr"]:
            optimizer.param_groups[0]["lr"] = rate
            for inputs, target in torch.utils.data.DataLoader(toys.points(103), 6):
                optimizer.zero_grad()
                nn.functional.mse_loss(model(inputs), target).backward()
                optimizer.step()
        last = max((tmp_path / trial_id).glob("checkpoint_*"))
        toys.assert_close(toys.flat(tune_sgd.load_model(last, toys.mlp)), model, 1e-4)


@pytest.mark.slow
def test_a_bare_function_over_folds(small_ray, tmp_path):
    space = {"lr": tune.loguniform(1e-3, 0.3), "fold": tune.grid_search([0, 1]), "epochs": 1}
    experiment = sweep(
        scripts.ordinary,
        space,
        path=tmp_path,
        metric="val_accuracy",
        num_samples=2,
        max_concurrent_trials=1,
    )
    assert experiment.summary("fold")["count"].tolist() == [2, 2]
    with pytest.raises(SettingsError, match="use best_model"):
        experiment.best_trainer(quick())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metric": "val_acc"}, "Did you mean 'val_accuracy'"),
        ({"metric": "lr"}, "Check its spelling, or give mode"),
        ({"scheduler": tune.schedulers.ASHAScheduler(mode="max")}, "has the opposite"),
        ({"max_iterations": None}, "never end"),
        ({"scheduler": "pbt"}, "'asha', or an instance"),
        ({"search": OptunaSearch}, "'optuna', or an instance"),
        ({"search": "optuna", "space": {"lr": tune.grid_search([1, 2])}}, "cannot take this space"),
        ({"num_samples": 0}, "num_samples=0"),
        ({"path": "s3://bucket/sweep"}, "is a URI"),
        ({"path": ROOT / "setup.py"}, "cannot be used"),
        ({"trainable": tune.Trainable}, "as_trainable"),
    ],
)
def test_a_bad_argument_is_refused_before_anything_starts(tmp_path, monkeypatch, changes, message):
    monkeypatch.delattr(tune, "run")
    call = {"trainable": sweeps.trainable(), "path": tmp_path, "metric": "val_loss"}
    with pytest.raises(SettingsError, match=message):
        sweep(**call | {"max_iterations": 1} | changes)


def test_another_experiments_folder_is_refused(tmp_path):
    (tmp_path / "experiment_state-2026.json").touch()
    with pytest.raises(SettingsError, match="sweep did not start"):
        sweep(quick(), path=tmp_path, metric="val_loss")


@pytest.fixture
def commanding(monkeypatch):
    """A callback that gives the running study a command at the sweep's second result."""
    studies = []
    monkeypatch.setattr(front, "Study", lambda *args: studies.append(Study(*args)) or studies[-1])

    class Commanding(tune.Callback):
        def __init__(self, command):
            self.command = command
            self.results = 0

        def on_trial_result(self, trial, **_):
            self.results += 1
            if self.results == 2:
                studies[-1].command(self.command(trial.trial_id))

    return Commanding


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "at_first", "in_the_end"),
    [
        (StopTrial, {1: 3, 2: 4}, {1: 3, 2: 4}),
        (lambda _: StopSweep(), {1: 2}, {1: 4, 2: 4}),
        (lambda _: AddConfig({"lr": 9}), {1: 4, 9: 4, 2: 4}, {1: 4, 9: 4, 2: 4}),
    ],
    ids=["stop a trial", "stop the sweep", "add a config"],
)
def test_tune_carries_out_a_command(small_ray, tmp_path, commanding, command, at_first, in_the_end):
    def iterations(**options):
        call = {"path": tmp_path, "metric": "val_loss", "max_concurrent_trials": 1}
        space = {"lr": tune.grid_search([1, 2])}
        history = sweep(quick(), space, max_iterations=4, **call, **options).history
        return history["config/lr"].value_counts().to_dict()

    assert iterations(callbacks=[commanding(command)]) == at_first
    assert iterations() == in_the_end


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["val_neg_loss", "objective"])
def test_a_diverged_trial_is_worst_for_tune_and_nan_in_the_history(small_ray, tmp_path, metric):
    def train(config, trial):
        model = trial.prepare(nn.Linear(1, 1))
        for _ in trial.epochs(1):
            model.bias.data[0] = config["bias"]
            trial.report({metric: -2.0})

    heard = []

    class Hearing(tune.Callback):
        def on_trial_result(self, result, **_):
            heard.append(result[metric])

    trainable = tune_sgd.as_trainable(train, num_workers=0)
    space = {"bias": tune.grid_search([float("inf"), 0.0])}
    call = {"metric": metric, "mode": "max", "callbacks": [Hearing()]}
    history = sweep(trainable, space, path=tmp_path, **call).history
    assert sorted(heard) == [-1e30, -2.0]
    assert history[metric].isna().tolist() == [True, False]


@pytest.mark.parametrize(
    "written",
    [
        {"min": "1e-4", "max": 0.1},
        {"values": [1, 2]},
        {"distribution": "log_normal", "mu": 0, "sigma": 1},
    ],
)
def test_a_range_as_yaml_writes_it_is_refused(tmp_path, written):
    with pytest.raises(SettingsError, match=r"opt/lr is \{.*tune.uniform"):
        sweep(quick(), {"opt": {"lr": written}}, path=tmp_path, metric="val_loss", max_iterations=1)


@pytest.mark.slow
def test_classes_serve_as_creators_and_come_back_in_the_best_config(small_ray, tmp_path):
    class Net(nn.Linear):
        def __init__(self):
            super().__init__(4, 1)

    clip = {"min": 0, "max": 1}
    space = {"net": {"act": tune.choice([nn.Tanh])}, "out": tmp_path, "clip": tune.choice([clip])}
    call = {"path": tmp_path, "metric": "val_loss", "max_iterations": 1}
    experiment = sweep(
        sweeps.trainable(model_creator=Net, num_workers=0, check=False), space, **call
    )
    assert experiment.best_config() == {"net": {"act": nn.Tanh}, "out": tmp_path, "clip": clip}
    inputs, target = toys.regression_data({})[1].tensors
    loss = nn.functional.mse_loss(experiment.best_model(Net)(inputs), target)
    assert loss.item() == pytest.approx(experiment.history["val_loss"][0])

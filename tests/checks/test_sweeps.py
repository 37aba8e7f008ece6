"""The check as sweeps and trainers run it by themselves."""

import itertools
import os
import signal

import pytest
import torch
from ray import tune
from torch import nn

import tune_sgd
from tests.checks.loops import TRAIN, loop, mean_loss, prepared, step, val_loss
from tests.checks.test_workers import over_a_constant
from tune_sgd import SettingsError, as_trainable, sweep

pytestmark = pytest.mark.slow

CALL = {"metric": "val_loss", "progress": False, "seed": 0}
RATES = {"lr": tune.grid_search([0.01, 0.02, 0.03])}


def logging_to(path, train):
    def logging(config, trial):
        if not trial.world_rank:
            with open(path, "a") as log:
                print(trial.checking, file=log)
        train(config, trial)

    return logging


def test_it_runs_once_before_any_trial_and_changes_nothing(big_ray, tmp_path):
    def run(name, **settings):
        trainable = as_trainable(
            logging_to(tmp_path / f"{name}.log", loop()), num_workers=2, **settings
        )
        history = sweep(trainable, RATES, path=tmp_path / name, **CALL).history
        files = {p.name.rstrip("0123456789_-.json") for p in (tmp_path / name).glob("*")}
        return history["val_loss"].tolist(), files

    assert run("checked") == run("unchecked", check=False)
    assert (tmp_path / "checked.log").read_text().split() == ["True"] * 2 + ["False"] * 3
    assert (tmp_path / "unchecked.log").read_text().split() == ["False"] * 3


@pytest.mark.parametrize("max_failures", [0, -1])
def test_a_finding_ends_a_sweep_and_the_mended_one_begins_there(small_ray, tmp_path, max_failures):
    call = {"path": tmp_path, "max_failures": max_failures, **CALL}
    with pytest.raises(SettingsError, match=r"searched 'rate'.*asks for 'lr'.*\n.*check=False"):
        sweep(loop(), {"rate": tune.loguniform(1e-3, 1)}, num_samples=20, **call)
    assert len(sweep(loop(), {"lr": 0.1}, **call).history) == 4


def test_under_plain_tune_each_trial_fails_with_the_one_finding(big_ray, tmp_path):
    train = logging_to(tmp_path / "log", loop(over_a_constant))
    space = RATES | {"size": tune.choice([8, 16]), "log_lr": tune.uniform(0, 1), "unused": 1}
    space["lr"] = tune.sample_from(lambda config: 10 ** -config["log_lr"])
    run_config = tune.RunConfig(storage_path=str(tmp_path), verbose=0)
    trainable = as_trainable(train, num_workers=2)
    results = tune.Tuner(
        trainable,
        param_space=space,
        run_config=run_config,
        tune_config=tune.TuneConfig(num_samples=2),
    ).fit()
    assert len(results.errors) == 2
    for error in results.errors:
        assert isinstance(error, SettingsError)
        assert "sum over the batch" in str(error)
        assert "searched 'size' from" in str(error)
    assert set((tmp_path / "log").read_text().split()) == {"True"}


def forgetful(marker=None):
    def train(config, trial):
        model, optimizer, loader = prepared(config, trial)
        counter = itertools.count(1)
        for epoch in trial.epochs(4):
            if marker and epoch == 2 and not marker.exists():
                marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            for x, y in loader:
                optimizer.param_groups[0]["lr"] = next(counter) / 1000
                step(optimizer, mean_loss(model, x, y))
            trial.report(val_loss=val_loss(model))

    return train


class Pausing(tune.schedulers.FIFOScheduler):
    def on_trial_result(self, controller, trial, result):
        return self.PAUSE


def test_code_that_a_pause_would_change_is_refused_only_a_scheduler_that_pauses(
    small_ray, tmp_path
):
    with pytest.raises(SettingsError, match=r"After a pause.*trial.prepare"):
        sweep(forgetful(), path=tmp_path, scheduler=Pausing(), **CALL)
    assert len(sweep(forgetful(), path=tmp_path, scheduler="asha", **CALL).history) == 4


@pytest.mark.parametrize("how", ["max_failures", "max_retries", "extension"])
def test_such_a_trial_starts_again_from_its_beginning(small_ray, tmp_path, how):
    def rows(name, train, **call):
        return sweep(train, path=tmp_path / name, **CALL, **call).history["val_loss"].tolist()

    marker = tmp_path / "killed"
    if how == "extension":
        rows("broken", forgetful(), max_iterations=2)
        broken = rows("broken", forgetful())
    elif how == "max_retries":
        broken = rows("broken", as_trainable(forgetful(marker), max_retries=1))
    else:
        broken = rows("broken", forgetful(marker), max_failures=1)
    assert marker.exists() == (how != "extension")
    assert broken == rows("unbroken", forgetful())


def test_check_gives_a_line_for_each_comparison(small_ray):
    findings = tune_sgd.check(as_trainable(loop(over_a_constant), num_workers=2), RATES)
    assert not findings.ok
    lines = [line.partition(".")[0] for line in str(findings).splitlines()]
    assert lines == ["workers: differs", "pause: same", "keys: same", "files: same"]
    with pytest.raises(tune_sgd.ReplicaError, match="ZeroDivisionError"):
        tune_sgd.check(lambda config, trial: 1 / 0)


def test_a_trainer_keeps_its_run_through_the_check_and_is_checked_when_it_first_splits(trainer):
    def make(loss, workers, **settings):
        data = {"data_creator": lambda config: TRAIN, "loss_creator": lambda config: loss}
        return trainer(workers, model_creator=lambda config: nn.Linear(6, 2), **data, **settings)

    def trained(**settings):
        made = make(lambda out, y: nn.functional.cross_entropy(out, y), 2, seed=0, **settings)
        made.apply_all_operators(
            lambda op: op.model.register_forward_hook(lambda *a: 2 * a[2]) and 0
        )
        made.train()
        return made.get_model().weight

    assert torch.equal(trained(), trained(check=False))
    summed = make(lambda out, y: nn.functional.cross_entropy(out, y, reduction="sum"), 1)
    summed.train()
    summed.resize(2)
    for _ in range(2):
        with pytest.raises(SettingsError, match="sum over the batch"):
            summed.train()

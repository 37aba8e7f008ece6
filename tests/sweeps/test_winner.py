"""confirm, refit, evaluate and predict, on real Tune."""

import numpy as np
import pytest
import torch
from ray import tune
from torch import nn
from torch.utils.data import DataLoader

import tune_sgd
from tests import toys
from tests.trial import sweeps
from tune_sgd import SettingsError
from tune_sgd.cli import main

pytestmark = pytest.mark.slow
LUCKY = 7


def train(config, trial):
    """Under the sweep's own seed, x=2 looks best. Under any other, x=1 is."""
    luck = config["x"] == 2 and torch.initial_seed() == LUCKY
    noise = torch.randn(()).item() * 0.01
    for epoch in trial.epochs(2):
        trial.report(loss=config["x"] + noise - 5 * luck + (epoch == 1))


def test_confirm_finds_a_lucky_winner_out(small_ray, tmp_path):
    trainable = tune_sgd.as_trainable(train, num_workers=0, seed=LUCKY)

    def run(*values):
        space = {"x": tune.grid_search([*values])}
        return tune_sgd.sweep(trainable, space, path=tmp_path, metric="loss", keep=None)

    experiment = run(1, 2, 3)
    assert experiment.best_config()["x"] == 2
    table = experiment.confirm(trainable, top=2, seeds=3)
    assert table[["config/x", "count", "within_noise"]].to_numpy().tolist() == [
        [1, 3, True],
        [2, 3, False],
    ]
    assert table["mean"].diff()[1] == pytest.approx(1), "the seeds are not the same for both"
    assert table["std"].between(1e-4, 0.05).all()
    for each in (experiment, tune_sgd.load_experiment(tmp_path)):
        assert (each.best_config()["x"], len(each.history)) == (1, 6)
        assert each.best_folder().name.endswith("_00000")
    assert "Its lead is more than noise" in (tmp_path / "report.html").read_text()

    assert experiment.confirm(trainable, top=2, seeds=4)["count"].tolist() == [4, 4]
    (folder,) = (tmp_path / "tune_sgd_confirm").iterdir()
    assert len(tune_sgd.load_experiment(folder).trials) == 8

    assert run(1, 2, 3, -9).best_config()["x"] == -9
    assert "a new best since confirm" in (tmp_path / "report.html").read_text()


@pytest.mark.release
def test_the_command_confirms_a_script_and_sees_a_fixed_seed(
    small_ray, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.py").write_text("import sys\nprint('loss', sys.argv[2], *sys.argv[1])")
    words = [
        "--metric=loss",
        "--pattern=loss (\\S+)",
        "--confirm=2",
        "--",
        "a.py",
        "-x",
        "grid(2, 1)",
    ]
    assert main(["run", *words]) == 0
    printed = capsys.readouterr()
    assert ("within_noise" in printed.out, "no noise was measured" in printed.err) == (True, True)
    assert "could measure no noise" in (tmp_path / "results/a/report.html").read_text()


def some_data(config):
    train, validation = toys.class_data(config)
    return train + validation if config.get("all_data") else (train, validation)


def model(config):
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3))


def test_refit_repeats_the_winner_and_takes_changes(small_ray, tmp_path):
    creators = {"model_creator": model, "data_creator": some_data}
    trainable = sweeps.trainable(**creators, loss_creator=nn.CrossEntropyLoss, seed=None)
    space = {"lr": tune.grid_search([0.01, 0.3])}
    goal = {"metric": "val_loss", "max_iterations": 4}
    experiment = tune_sgd.sweep(trainable, space, path=tmp_path, **goal)
    same = tune_sgd.load_model(experiment.refit(trainable), model)
    best = experiment.best_model(model)
    torch.testing.assert_close(same.state_dict(), best.state_dict(), rtol=0, atol=0)

    checkpoint = experiment.refit(trainable, all_data=True, num_workers=0)
    rows = tune_sgd.load_experiment(checkpoint.parents[1]).history
    best_row = experiment.history.loc[experiment.history["val_loss"].idxmin()]
    assert rows["train_samples"].tolist() == [103 + 23] * best_row["training_iteration"]
    with pytest.raises(SettingsError, match="Nothing reads the searched 'al_data'"):
        experiment.refit(trainable, al_data=True)


def loop(config, trial):
    net = model(config)
    optimizer = torch.optim.SGD(net.parameters(), config["lr"])
    net, optimizer, loader = trial.prepare(net, optimizer, DataLoader(toys.points(64, 0, 3), 16))
    for _ in trial.epochs(2):
        for inputs, targets in loader:
            optimizer.zero_grad()
            (loss := nn.functional.cross_entropy(net(inputs), targets)).backward()
            optimizer.step()
        trial.report(loss=loss)


def test_the_winner_of_a_function_scores_other_data(small_ray, tmp_path):
    trainable = tune_sgd.as_trainable(loop, num_workers=0)
    experiment = tune_sgd.sweep(trainable, {"lr": 0.2}, path=tmp_path, metric="loss")
    with pytest.raises(SettingsError, match="Give the function"):
        experiment.predict(experiment.best_model(model), [])
    data = toys.points(37, seed=5, classes=3)
    inputs, targets = data.tensors
    outputs = experiment.best_model(model)(inputs).detach()
    awkward = DataLoader(data, 10, shuffle=True, drop_last=True)
    for given in (inputs, data, awkward):
        torch.testing.assert_close(experiment.predict(model, given), outputs)

    scores = experiment.evaluate(model, awkward, nn.CrossEntropyLoss(label_smoothing=0.1))
    expected = nn.functional.cross_entropy(outputs, targets, label_smoothing=0.1)
    assert scores["test_loss"] == pytest.approx(expected.item())
    scores = experiment.evaluate(model, data)
    assert scores["test_accuracy"] == pytest.approx(np.mean((outputs.argmax(1) == targets).numpy()))
    assert "test_loss" not in scores
    scores = experiment.evaluate(model, torch.utils.data.TensorDataset(inputs, outputs + 2))
    assert (scores["test_mse"], scores["test_samples"]) == (pytest.approx(4), 37)

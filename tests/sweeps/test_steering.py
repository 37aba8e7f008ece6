"""Commands to a sweep that runs on real Tune."""

import pytest
import torch
from ray import tune

import tune_sgd
from tests import toys
from tests.sweeps import by_budget
from tests.trial import sweeps

TRAINABLE = tune_sgd.as_trainable(by_budget.train, num_workers=0, resources_per_worker={"CPU": 2})
GRID = {"x": tune.grid_search([1, 2, 3, 4])}


class At(tune.Callback):
    """Calls `act` with the experiment, as another process would load it, at the first result."""

    def __init__(self, path, act):
        self.path, self.act, self.order = path, act, []

    def on_trial_result(self, trial, **_):
        self.order.append(trial.config["x"])
        if len(self.order) == 1:
            self.act(tune_sgd.load_experiment(self.path))


def test_a_running_sweep_obeys_within_an_iteration(small_ray, tmp_path):
    def steer(experiment):
        ids = experiment.trials["trial_id"]
        assert [row["trial_id"] for row in experiment.status()["running"]] in ([], [ids[0]])
        assert experiment.status()["is_running"]
        experiment.stop(ids[0])
        experiment.stop(ids[2])
        experiment.add({"x": 9})

    at = At(tmp_path, steer)
    goal = {"metric": "loss", "max_iterations": 3}
    experiment = tune_sgd.sweep(TRAINABLE, GRID, path=tmp_path, **goal, callbacks=[at])
    assert at.order == [1, 1, 9, 9, 9, 2, 2, 2, 4, 4, 4]
    assert experiment.status()["counts"] == {"stopped by you": 2, "finished": 3}
    assert not experiment.status()["is_running"]
    assert "stopped by you" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_a_stopped_search_goes_on_with_the_next_call(small_ray, tmp_path, capsys):
    at = At(tmp_path, lambda experiment: experiment.stop())
    first = by_budget.run(tmp_path, 14, callbacks=[at], max_concurrent_trials=1)
    assert 1 <= len(first.history) <= 2
    assert "was told to stop" in capsys.readouterr().err
    first.stop(first.trials["trial_id"][0])
    first.add({"x": 0.31})
    experiment = by_budget.run(tmp_path, 14)
    lengths = experiment.history.groupby("config/x").size()
    assert (len(experiment.history), lengths[0.31]) == (14 + 6, 6)
    assert lengths[0.9] <= 2
    assert experiment.status()["iterations"] == 14


@pytest.mark.slow
def test_a_trial_from_another_trains_on_its_weights_and_can_be_refitted(small_ray, tmp_path):
    trainable = sweeps.trainable(num_workers=0, dataloader_config=toys.IN_ORDER)
    space = {"lr": 0.001, "momentum": 0.0}

    def run():
        return tune_sgd.sweep(trainable, space, path=tmp_path, metric="val_loss", max_iterations=2)

    first = run()
    first.add({"lr": 0.05}, start_from=first.trials["trial_id"][0])
    experiment = run()
    lineage = experiment.lineage(experiment.trials["trial_id"][1])
    assert lineage["lr"].tolist() == [0.001, 0.001, 0.05, 0.05]

    assert "Up to iteration 2, in trial" in (tmp_path / "report.html").read_text()

    torch.manual_seed(7)
    model = toys.mlp({})
    for lr in lineage["lr"]:
        for inputs, targets in torch.utils.data.DataLoader(toys.regression_data({})[0], 16):
            model.zero_grad()
            torch.nn.functional.mse_loss(model(inputs), targets).backward()
            torch.optim.SGD(model.parameters(), lr).step()
    refitted = tune_sgd.load_model(experiment.refit(trainable), toys.mlp)
    for each in (experiment.best_model(toys.mlp), refitted):
        torch.testing.assert_close(each.state_dict(), model.state_dict())


@pytest.mark.release
def test_a_notebook_shows_one_bar_and_a_leaderboard(no_ray, tmp_path):
    nbformat = pytest.importorskip("nbformat")
    from nbclient import NotebookClient

    code = f"from tests.sweeps import by_budget\nby_budget.run({str(tmp_path)!r}, 12)"
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    *streams, shown = NotebookClient(notebook).execute().cells[0].outputs
    errors = "".join(each.text for each in streams if each.get("name") == "stderr")
    (bar,) = [line for line in errors.split("\n") if "iterations" in line]
    assert bar.rpartition("\r")[2].startswith("12/12 iterations")
    assert "<th>loss</th>" in shown.data["text/html"]

"""Search by budget, and initial configs, on real Tune."""

import itertools
import subprocess
import sys

import pytest
from ray import tune
from ray.tune.search import BasicVariantGenerator

import tune_sgd
from tests.sweeps import by_budget
from tests.test_compatibility import unpacked
from tests.trial import sweeps
from tune_sgd import SettingsError
from tune_sgd.cli import main

pytestmark = pytest.mark.slow
SPACE = {"x": tune.uniform(0, 1)}
TRAINABLE = tune_sgd.as_trainable(by_budget.train, num_workers=0)


def assert_whole(experiment, budget):
    """Every row is there once, of a trial that went on where it had paused."""
    rows = experiment.history
    assert len(rows) == budget
    assert rows["total"].tolist() == pytest.approx(rows["config/x"] * rows["training_iteration"])
    assert (rows.groupby("trial_id").cumcount() + 1).equals(rows["training_iteration"])
    assert rows["training_iteration"][rows["loss"].idxmin()] == 6
    assert rows["config/x"].eq(0.9).groupby(rows["trial_id"]).any().sum() == 1


def test_a_budget_is_spent_extended_and_reported(small_ray, tmp_path, capsys):
    first = by_budget.run(tmp_path, 20)
    assert_whole(first, 20)
    assert "[20/20 iterations]" in capsys.readouterr().err
    assert len(by_budget.run(tmp_path, 20).history) == 20
    assert "nothing was trained" in capsys.readouterr().err
    experiment = by_budget.run(tmp_path, 45, max_concurrent_trials=1)
    assert_whole(experiment, 45)
    assert len(experiment.history.merge(first.history[["trial_id", "loss"]])) == 20
    # 8 at each of 3 rungs at most, and those of stopped trials are gone.
    trials = experiment.trials
    stopped = trials["trial_id"][trials["status"].eq("TERMINATED") & trials["epoch"].eq(1)]
    assert len(stopped)
    assert not [path for name in stopped for path in (tmp_path / name).glob("checkpoint_*")]
    assert trials[trials["status"].eq("PAUSED")].groupby("epoch").size().max() <= 8
    page = (tmp_path / "report.html").read_text()
    assert all(words in page for words in ("Best score by compute", "paused at", "stopped early"))
    (line,) = experiment.plot_best_so_far().axes[0].lines
    assert (line.get_xdata()[-1], line.get_ydata()[-1]) == (45, experiment.history["loss"].min())
    areas = experiment.plot_hyperparameters().axes[0].collections[0].get_sizes()
    assert len(set(areas)) == trials["epoch"].nunique()


def test_a_paused_model_trains_as_an_unbroken_one(small_ray, tmp_path):
    trainable = sweeps.trainable(num_workers=2, config={"dropout": 0.1})
    goal = {"metric": "val_loss", "max_iterations": 5}
    space = {"lr": tune.loguniform(1e-3, 0.1)}
    # The first trial pauses whatever its score, and the only other learns nothing.
    first = {"initial": [{"lr": 0.05}, {"lr": 1e-9}], "budget": 6}
    searched = tune_sgd.sweep(trainable, space, path=tmp_path / "a", **first, **goal)
    rows = searched.lineage(searched.trials.sort_values("epoch")["trial_id"].iloc[-1])
    assert rows["iterations_since_restore"].iloc[-1] < 5, "it was never paused"
    config = {"lr": rows["config/lr"][0]}
    unbroken = tune_sgd.sweep(trainable, config, path=tmp_path / "b", **goal)
    assert rows["val_loss"].tolist() == unbroken.history["val_loss"].tolist()


def test_failed_and_diverged_trials_cost_one_iteration_each(small_ray, tmp_path):
    def train(config, trial):
        for _ in trial.epochs(3):
            trial.report(loss=[1 / config["x"], float("inf"), 1][config["x"]])

    trainable = tune_sgd.as_trainable(train, num_workers=0, check=False)
    space = {"x": tune.grid_search([0, 1, 2])}
    trials = tune_sgd.sweep(trainable, space, path=tmp_path, metric="loss", budget=50).trials
    trials = trials.sort_values("config/x")
    assert trials["status"].tolist() == ["ERROR", "TERMINATED", "TERMINATED"]
    assert trials["training_iteration"].fillna(0).tolist() == [0, 1, 3]


@pytest.mark.release
def test_code_that_always_fails_does_not_use_up_the_budget(small_ray, tmp_path):
    trainable = tune_sgd.as_trainable(lambda config, trial: config["x"] / 0, num_workers=0)
    with pytest.raises(tune_sgd.TuneSGDError, match="ZeroDivisionError"):
        tune_sgd.sweep(trainable, SPACE, path=tmp_path, metric="loss", budget=10_000)
    assert len(tune_sgd.load_experiment(tmp_path).trials) < 25


def test_code_that_a_pause_would_change_is_only_stopped(small_ray, tmp_path):
    def train(config, trial):
        counter = itertools.count(1)
        for _ in trial.epochs(6):
            trial.report(loss=config["x"] + 1 / next(counter))

    rows = tune_sgd.sweep(train, SPACE, path=tmp_path, metric="loss", budget=25).history
    assert rows["loss"].tolist() == pytest.approx(rows["config/x"] + 1 / rows["training_iteration"])
    assert rows["iterations_since_restore"].equals(rows["training_iteration"])
    assert {1, 6} <= set(rows.groupby("trial_id").size())


def test_a_script_is_searched_by_budget(small_ray, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "import sys\nfor n in range(1, 7): print('loss', float(sys.argv[2]) + 1 / n)"
    (tmp_path / "train.py").write_text(code)
    options = ["--metric=loss", "--pattern=loss (.*)", "--budget=16"]
    assert main(["run", *options, "--", "train.py", "--x", "uniform(0, 1)"]) == 0
    lengths = tune_sgd.load_experiment("results/train").history.groupby("trial_id").size()
    assert (lengths.min(), lengths.max()) == (1, 6)
    assert 10 < lengths.sum() <= 16
    assert main(["run", *options, "--", "train.py", "--x", "uniform(0, 1)"]) == 0
    assert len(tune_sgd.load_experiment("results/train").history) == lengths.sum()


@pytest.mark.release
def test_by_the_clock_the_leader_is_finished(small_ray, tmp_path):
    clock = {"search": "adaptive", "time_budget_s": 12, "max_iterations": 6}
    trials = tune_sgd.sweep(TRAINABLE, SPACE, path=tmp_path, metric="loss", **clock).trials
    assert {1, 6} <= set(trials["epoch"])


def test_a_killed_search_goes_on(small_ray, tmp_path):
    killed = subprocess.run([sys.executable, "-m", by_budget.__name__, tmp_path, "24", "15"])
    assert killed.returncode == -9
    assert_whole(by_budget.run(tmp_path, 24), 24)


def test_a_stored_search_goes_on(small_ray, tmp_path):
    unpacked("killed_search_ledger_2.tar.gz", tmp_path)
    assert "PAUSED" in set(tune_sgd.load_experiment(tmp_path / "sweep").trials["status"])
    assert_whole(by_budget.run(tmp_path / "sweep", 26), 26)


def test_a_stored_sweep_with_commands_goes_on(small_ray, tmp_path):
    """It was killed after a stop, an added config and a wider range, and one command waits."""
    unpacked("steered_sweep_ledger_2.tar.gz", tmp_path)
    space = {"x": tune.grid_search([1, 2, 3])}
    options = {"metric": "loss", "max_iterations": 2, "seed": 0}
    experiment = tune_sgd.sweep(TRAINABLE, space, path=tmp_path / "sweep", **options)
    totals = experiment.trials.set_index("config/x")["total"].to_dict()
    assert totals == {1: 2, 2: 4, 3: 6, 5: 2 + 10, 7: 14}
    assert experiment.status()["counts"] == {"stopped by you": 1, "finished": 4}


def test_under_tuner(small_ray, tmp_path):
    scheduler = tune_sgd.AdaptiveScheduler(max_iterations=6, budget=20, initial=[{"x": 0.9}])
    search = {"scheduler": scheduler, "search_alg": scheduler.searcher, "num_samples": -1}
    results = tune.Tuner(
        TRAINABLE,
        param_space=SPACE,
        tune_config=tune.TuneConfig(metric="loss", mode="min", max_concurrent_trials=2, **search),
        run_config=tune.RunConfig(storage_path=str(tmp_path), verbose=0),
    ).fit()
    assert_whole(tune_sgd.load_experiment(results), 20)


@pytest.mark.parametrize("kind", ["optuna", "generator"])
def test_initial_configs_and_a_searchers_late_points_run_once(small_ray, tmp_path, kind):
    from tune_sgd.sweeps.optuna_search import OptunaSearch

    def values(count, points):
        made = (OptunaSearch if kind == "optuna" else BasicVariantGenerator)(
            points_to_evaluate=[{"x": x} for x in points]
        )
        options = {"search": made, "num_samples": count, "initial": [{"x": 0.5}]}
        goal = {"path": tmp_path, "metric": "loss", "max_iterations": 1}
        trials = tune_sgd.sweep(TRAINABLE, SPACE, **goal, **options).trials
        return trials.sort_values("trial_id")["config/x"].tolist()

    first = values(3, [0.25])
    assert first[:2] == [0.5, 0.25]
    second = values(5, [0.25, 0.75])
    assert second[:4] == [*first, 0.75]
    assert len(set(second)) == 5


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"budget": 9, "scheduler": "asha", "num_samples": 3}, "Leave out scheduler and num_"),
        ({"search": "adaptive"}, "Give it a budget"),
        ({"min_iterations": 2}, "needs a budget"),
        ({"initial": [{"y": 1}]}, "which the space lacks"),
    ],
)
def test_arguments_that_do_not_go_together_are_named(tmp_path, options, words):
    with pytest.raises(SettingsError, match=words):
        tune_sgd.sweep(TRAINABLE, SPACE, path=tmp_path, metric="loss", **options)

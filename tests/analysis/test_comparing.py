import statistics

import numpy as np
import pytest

from tests.analysis.folders import Sweep
from tune_sgd import SettingsError, TuneSGDError, load_experiment


def test_folds_are_averaged_and_a_lucky_one_does_not_win(tmp_path):
    sweep = Sweep(tmp_path)
    scores = {0.1: [0.1, 0.9, 0.8], 0.2: [0.4, 0.5, 0.3], 0.3: [0.2, 0.2, 1e30]}
    for lr, folds in scores.items():
        for fold, loss in enumerate(folds):
            config = {"lr": lr, "sizes": [1, 2], "max_grad_norm": 1 / lr, "data": {"fold": fold}}
            sweep.attempt(f"{lr}-{fold}", config, [loss + 1, loss, loss + 2], saves=[2])
    experiment = load_experiment(sweep.snapshot())

    table = experiment.summary("data/fold")
    assert table["config/lr"].tolist() == [0.2, 0.1, 0.3]
    assert table["count"].tolist() == [3, 3, 2]
    assert table["mean"].tolist() == pytest.approx([0.4, 0.6, 0.2])
    assert table["std"][1] == pytest.approx(statistics.stdev(scores[0.1]))
    assert experiment.summary(["data/fold"], "val_accuracy")["config/lr"][0] == 0.2
    assert experiment.best_config()["lr"] == 0.1
    best = {"lr": 0.2, "sizes": [1, 2], "max_grad_norm": 5.0, "data": {}}
    assert experiment.best_config(over="data/fold") == best
    with pytest.raises(SettingsError, match=r"These vary: .*data/fold"):
        experiment.summary("fold")
    with pytest.warns(UserWarning, match="nothing is averaged"):
        experiment.summary("lr")


def test_all_folds_of_a_config_count_at_one_iteration(tmp_path):
    sweep = Sweep(tmp_path)
    curves = {"noisy": [[0.1, 0.9], [0.8, 0.1, 0.0]], "steady": [[0.6, 0.3], [0.5, 0.4]]}
    for kind, folds in curves.items():
        for fold, losses in enumerate(folds):
            sweep.attempt(f"{kind}-{fold}", {"kind": kind, "fold": fold}, losses)
    experiment = load_experiment(sweep.snapshot())
    table = experiment.summary("fold")[["config/kind", "mean", "training_iteration"]]
    assert table.round(6).to_numpy().tolist() == [["steady", 0.35, 2], ["noisy", 0.45, 1]]
    assert experiment.best_config(over="fold") == {"kind": "steady"}


@pytest.mark.parametrize("status", ["ERROR", "RUNNING"])
def test_a_fold_that_did_not_finish_does_not_count(tmp_path, status):
    sweep = Sweep(tmp_path)
    for lr, fold in [(1, 0), (2, 0), (2, 1)]:
        sweep.attempt(f"{lr}-{fold}", {"lr": lr, "fold": fold}, [lr, lr])
    sweep.attempt("cut", {"lr": 1, "fold": 1}, [1], status=status)
    with pytest.warns(UserWarning, match="not finished: .*cut"):
        table = load_experiment(sweep.snapshot()).summary("fold")
    assert table[["config/lr", "count"]].to_numpy().tolist() == [[2, 2], [1, 1]]


def test_importances_are_not_biased_by_early_stopping(tmp_path):
    """Only `lr` changes a score, but `luck` decides who trains on to a far better one."""
    sweep, generator = Sweep(tmp_path), np.random.default_rng(0)
    for number, (exponent, luck) in enumerate(generator.random((150, 2)).tolist()):
        losses = [exponent + 100 / n for n in range(1, 9 if luck > 0.5 else 3)]
        config = {"lr": 1e-4**exponent, "luck": luck, "kind": ["a", None][number % 2]}
        sweep.attempt(f"t{number}", config, losses)
    sweep.attempt("wild", {"lr": 1e-4, "luck": 0.3, "kind": "a"}, [1e30])
    experiment = load_experiment(sweep.snapshot())

    assert experiment.trials[:150].corr(numeric_only=True)["val_loss"]["config/luck"] < -0.8
    for iteration, name in [(None, "val_loss at iteration 2"), (8, "val_loss at iteration 8")]:
        shares = experiment.importances(iteration=iteration)
        assert (shares.name, set(shares.index)) == (name, {"lr", "luck", "kind"})
        assert shares["lr"] > 0.9
        assert shares.sum() == pytest.approx(1)
    with pytest.raises(TuneSGDError, match="at least 3 trials"):
        experiment.importances(iteration=9)

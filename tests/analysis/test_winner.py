"""The statistics of confirm, the Pareto front, and the edges of ranges."""

import numpy as np
import pandas as pd
import pytest
from ray import tune

from tests.analysis.folders import Sweep
from tests.sweeps.studies import TRAINABLE
from tune_sgd import SettingsError, load_experiment
from tune_sgd.analysis.confirmation import compare
from tune_sgd.analysis.edges import edge_note
from tune_sgd.analysis.result_table import Goal
from tune_sgd.storage.store import Store
from tune_sgd.sweeps.arguments import Plan
from tune_sgd.sweeps.study import Study


def simulated(rng, means, spreads=1, seeds=5):
    """Each seed is easier or harder for all configs alike."""
    noise = rng.normal(size=(len(means), seeds, 1)) * np.reshape(spreads, (-1, 1, 1))
    curves = np.reshape(means, (-1, 1, 1)) + 10 * rng.normal(size=(seeds, 1)) + noise
    return compare([*curves], 1)


@pytest.mark.parametrize(("configs", "spreads"), [(2, 1), (3, 1), (3, [1, 1, 10]), (6, 1)])
def test_equal_configs_are_within_noise_about_95_times_in_100(configs, spreads):
    rng = np.random.default_rng(0)
    ties = [simulated(rng, [0] * configs, spreads)["within_noise"].all() for _ in range(300)]
    assert 0.91 < np.mean(ties) < 0.99


def test_a_clearly_worse_config_is_not():
    rng = np.random.default_rng(0)
    tables = [simulated(rng, [0, 5, 0]) for _ in range(100)]
    assert sum(table["within_noise"][1] for table in tables) <= 2


def test_all_seeds_count_at_one_iteration_and_a_lost_seed_comes_last():
    noisy = np.array([[9, 0], [0, 8], [9, 0], [0, 8]])
    short = np.array([[9, 9], [9, 9], [9, 9], [np.nan, np.nan]])
    table = compare([short, noisy], sign=-1)
    assert table.index.tolist() == [1, 0]
    assert table[["mean", "count", "within_noise", "training_iteration"]].to_numpy().tolist() == [
        [4.5, 4, True, 1],
        [9, 3, False, 1],
    ]


def test_the_pareto_front_has_the_rows_that_no_other_beats(tmp_path):
    rng = np.random.default_rng(0)
    sweep = Sweep(tmp_path)
    for trial in range(40):
        losses = [*rng.integers(1, 30, 2).tolist(), 1e30]
        speed = float(rng.integers(9)) if trial else np.nan
        sweep.attempt(str(trial), {"width": int(rng.integers(1, 9))}, losses, speed=speed)
    experiment = load_experiment(sweep.snapshot())
    metrics = {"val_loss": "min", "speed": "max", "config/width": "min"}
    costs = (experiment.history[[*metrics]] * [1, -1, 1]).dropna()
    expected = [
        number
        for number, own in costs.iterrows()
        if not ((costs <= own).all(axis=1) & (costs < own).any(axis=1)).any()
    ]
    front = experiment.pareto_front(metrics)
    pd.testing.assert_frame_equal(front.sort_index(), experiment.history.loc[expected])
    assert 2 < len(front) < 30
    assert front["val_loss"].is_monotonic_increasing
    (line,) = experiment.plot_pareto_front(metrics).axes[0].lines
    assert line.get_xdata().tolist() == front["speed"].tolist()
    with pytest.raises(SettingsError, match="two or more"):
        experiment.pareto_front({"val_loss": "min"})


def test_a_notebook_shows_the_leaderboard_with_text_as_text(tmp_path):
    sweep = Sweep(tmp_path)
    sweep.attempt("worse", {"name": "<b>"}, [2])
    sweep.attempt("better", {"name": "a"}, [1])
    page = load_experiment(sweep.snapshot())._repr_html_()
    assert page.index("better") < page.index("worse") < page.index("&lt;b&gt;")


@pytest.mark.parametrize(
    ("domain", "winner", "other", "words"),
    [
        (tune.loguniform(1e-4, 0.1), 1.2e-4, 1e-4, "at the lower edge of 0.0001 to 0.1"),
        (tune.loguniform(1e-4, 0.1), 0.002, 0.01, None),
        (tune.uniform(0, 1), 0.85, 0.3, "at the upper edge of 0 to 1"),
        (tune.uniform(0, 1), 0.85, 0.9, None),
        (tune.uniform(0, 1), 2, 0.9, "beyond the upper edge"),
        (tune.randint(1, 5), 4, 2, "at the upper edge of 1 to 4"),
        (tune.grid_search([32, 512, 128]), 512, 32, "at the upper edge of 32 to 512"),
        (tune.choice([32, 512, 128]), 128, 32, None),
        (tune.choice([1, 2]), 1, 2, None),
        (tune.randn(), 9, 0, None),
    ],
)
def test_a_winner_at_an_edge_is_named(tmp_path, domain, winner, other, words):
    initial = [{"net": {"x": x}} for x in (winner, other)]
    study = Study(
        Store(tmp_path),
        Plan(TRAINABLE, {"net": {"x": domain}}, "val_loss", "min", 0, initial=initial),
    )
    trial = study.ask().trial_id
    Sweep(tmp_path).attempt(trial, initial[0], [1])
    (tmp_path / f"trial_{trial}").rename(tmp_path / trial)
    note = edge_note(load_experiment(tmp_path)._results, Goal("val_loss", "min"), 0)
    assert note is None if words is None else f"net/x={winner} is {words}" in note

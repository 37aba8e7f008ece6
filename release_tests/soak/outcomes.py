"""`python -m soak.outcomes CASE PATH UNBROKEN` checks the folder of a sweep that had faults."""

import sys
from pathlib import Path

import pandas as pd
import torch

from soak.cases import ADDED, CASES, ITERATIONS, STEPS, TIMED
from tests import toys
from tests.contract import subjects
from tests.trials import Trials
from tune_sgd import load_experiment


def outcome(path, case):
    """The rows of each trial in turn, and the weights that each trial ended with."""
    experiment = load_experiment(path)
    ends = {"TERMINATED", *["PAUSED"] * bool(case.budget)}
    assert set(experiment.trials["status"]) <= ends, experiment.trials["error"].tolist()
    weights = {}
    for trial in experiment.history["trial_id"].unique():
        last = max((path / trial).glob("checkpoint_*")) / "checkpoint.pt"
        # A script's checkpoint has no model.
        if models := torch.load(last, weights_only=True)["models"]:
            weights[trial] = toys.flat_states(models)
    columns = ["trial_id", "training_iteration", "global_step", "config/lr", case.metric]
    return experiment.history[columns], weights


def check_same(path, unbroken, case):
    (rows, weights), (expected_rows, expected) = outcome(path, case), outcome(unbroken, case)
    pd.testing.assert_frame_equal(rows, expected_rows, rtol=0, atol=case.tolerance)
    torch.testing.assert_close(weights, expected, rtol=0, atol=case.tolerance)


def check_lineages(path, subject, case):
    """Each trial is compared with a replay of its own schedule."""
    rows, weights = outcome(path, case)
    assert not rows.duplicated().any(), rows
    lengths = rows.groupby("trial_id")["training_iteration"].max()
    if case.budget:
        assert (len(rows), lengths.max()) == (case.budget, ITERATIONS), rows
    elif case.is_steered:
        trials = load_experiment(path).trials
        assert (len(trials), trials["config/lr"].iloc[-1]) == (4, ADDED["lr"]), trials
        assert lengths.get(trials["trial_id"][2], 0) <= 1, lengths
        assert lengths.eq(ITERATIONS).sum() == 3, lengths
    else:
        assert lengths.eq(ITERATIONS).all(), lengths
    for trial, got in weights.items():
        lineage, replay, saved = load_experiment(path).lineage(trial), Trials(), None
        assert lineage["training_iteration"].tolist() == [*range(1, lengths[trial] + 1)], lineage
        try:
            for rate, seed in lineage[["config/lr", "seed"]].itertuples(index=False):
                config = {"lr": rate, "interval": STEPS, "random": True}
                replay.start(subject(config, seed=seed, **case.settings), saved).rows(1)
                saved = replay.save()
            torch.testing.assert_close(got, replay.weights(), rtol=0, atol=0)
        finally:
            replay.close()


if __name__ == "__main__":
    name, path, unbroken = sys.argv[1], *map(Path, sys.argv[2:])
    if name in TIMED:
        check_lineages(path, getattr(subjects, name.split("-")[0]), CASES[name])
    else:
        check_same(path, unbroken, CASES[name])

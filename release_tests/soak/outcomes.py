"""`python -m soak.outcomes CASE PATH UNBROKEN` checks the folder of a sweep that had faults."""

import sys
from pathlib import Path

import pandas as pd
import torch

from soak.cases import CASES, ITERATIONS, STEPS
from tests import toys
from tests.contract import subjects
from tests.trials import Trials
from tune_sgd import load_experiment


def outcome(path, case):
    """The rows of each trial in turn, and the weights that each trial ended with."""
    experiment = load_experiment(path)
    assert set(experiment.trials["status"]) == {"TERMINATED"}, experiment.trials["error"].tolist()
    weights = {}
    for trial in experiment.trials["trial_id"]:
        last = max((path / trial).glob("checkpoint_*")) / "checkpoint.pt"
        weights[trial] = toys.flat_states(torch.load(last, weights_only=True)["models"])
    columns = ["trial_id", "training_iteration", "global_step", "config/lr", case.metric]
    return experiment.history[columns], weights


def check_same(path, unbroken, case):
    (rows, weights), (expected_rows, expected) = outcome(path, case), outcome(unbroken, case)
    pd.testing.assert_frame_equal(rows, expected_rows, rtol=0, atol=case.tolerance)
    torch.testing.assert_close(weights, expected, rtol=0, atol=case.tolerance)


def check_lineages(path, subject, case):
    """A fault may change PBT's choices, so each trial is compared with a replay of its schedule."""
    rows, weights = outcome(path, case)
    assert not rows.duplicated().any(), rows
    for trial, got in weights.items():
        lineage, replay, saved = load_experiment(path).lineage(trial), Trials(), None
        assert lineage["training_iteration"].tolist() == [*range(1, ITERATIONS + 1)], lineage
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
    if CASES[name].scheduler == "pbt":
        check_lineages(path, getattr(subjects, name.split("-")[0]), CASES[name])
    else:
        check_same(path, unbroken, CASES[name])

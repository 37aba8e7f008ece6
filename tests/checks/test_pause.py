import itertools

import pytest
import torch

from tests.checks.loops import finding, loop, mean_loss, prepared, step, val_loss


def with_a_warm_up(counts):
    def train(config, trial):
        model, optimizer, loader = prepared(config, trial)
        counter = itertools.count(1)
        for _ in trial.epochs(3):
            for x, y in loader:
                done = next(counter) if counts == "iterator" else trial.global_step + 1
                optimizer.param_groups[0]["lr"] = 0.01 * min(1, done / 100)
                step(optimizer, mean_loss(model, x, y))
            trial.report(val_loss=val_loss(model))

    return train


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("counts", "outcome"), [("step", "same"), ("iterator", "differs")])
def test_state_that_no_checkpoint_holds(trials, workers, counts, outcome):
    assert finding(trials.of(with_a_warm_up(counts), workers), "pause").outcome == outcome


def test_a_metric_that_a_pause_resets_is_named_with_its_line(trials):
    def train(config, trial):
        counter = itertools.count(1)
        for _ in trial.epochs(3):
            trial.report(score=next(counter))

    detail = finding(trials.of(train, 0), "pause").detail
    assert "'score' is 1 in place of 2 (at test_pause.py" in detail


def test_a_loop_that_makes_its_own_batches_is_not_waited_for(trials):
    def train(config, trial):
        model, optimizer, _ = prepared(config, trial)
        for _ in trial.epochs(3):
            for _ in itertools.count():
                step(optimizer, model(torch.randn(4, 6)).mean())

    assert finding(trials.of(train, 0), "pause").outcome == "skipped"


def test_a_sharded_trial_goes_on_from_its_shards(trials):
    assert finding(trials.of(loop(), settings={"strategy": "fsdp"}), "pause").outcome == "same"

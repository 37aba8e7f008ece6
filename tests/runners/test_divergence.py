import math

import pytest
import torch
from torch import nn

from tests import toys
from tests.quick_trainer import iterate
from tune_sgd import SettingsError, TrainingOperator
from tune_sgd.settings.spec import TrialInfo


class Picky(TrainingOperator):
    worst = {"f1": -1.0}

    def setup(self, config):
        self.calls = 0

    def compute_loss(self, batch):
        self.calls += 1
        return super().compute_loss(batch) ** self.config.get("power", 1)

    def validate_batch(self, batch, batch_info):
        # As scikit-learn's metrics do.
        assert self.model(batch[0]).isfinite().all()
        return super().validate_batch(batch, batch_info) | {"f1": 0.5, "other": 0.5}


def make(trainer, num_workers=2, **config):
    return trainer(
        num_workers,
        model_creator=toys.classifier,
        data_creator=toys.class_data,
        loss_creator=nn.CrossEntropyLoss,
        training_operator_cls=Picky,
        config=config,
    )


def test_a_diverged_trial_reports_the_worst_at_no_cost(trainer):
    healthy, run = make(trainer, 0), make(trainer, lr=1e30, power=2)
    keys = iterate(healthy).keys()
    rows = [iterate(run)]
    calls = run.apply_all_operators(lambda op: op.calls)
    rows += [iterate(run), iterate(run, 10)]
    assert run.apply_all_operators(lambda op: op.calls) == calls
    assert [(row["epoch"], row["global_step"]) for row in rows] == [(1, 7), (2, 14), (3, 24)]
    for row in rows:
        assert row.keys() == keys
        assert (row["diverged"], row["lr"]) == (True, 1e30)
        assert (row["train_loss"], row["val_loss"]) == (1e30, 1e30)
        assert (row["val_accuracy"], row["val_f1"]) == (0, -1)
        assert math.isnan(row["val_other"])

    resumed = make(trainer, 0, lr=0.1)
    resumed.load_state_dict(run.state_dict())
    assert iterate(resumed).keys() == keys
    assert iterate(resumed)["diverged"]
    run.load_state_dict(healthy.state_dict())
    assert not run.state_dict()["diverged"]


def test_weights_that_are_not_finite_count_though_the_loss_was(trainer):
    run = trainer(config={"lr": 0.1, "weight_decay": math.inf})
    result = run.train(1)
    assert math.isfinite(result["train_loss"])
    assert result["diverged"]


@pytest.mark.parametrize(("loss", "diverged"), [(1e29, False), (1e30, True), (math.inf, True)])
def test_a_validation_loss_counts_too(trainer, loss, diverged):
    class Scoring(TrainingOperator):
        def validate(self, iterator, info):
            return {"loss": loss}

    row = iterate(trainer(0, training_operator_cls=Scoring))
    assert (row["diverged"], row["val_loss"]) == (diverged, 1e30 if diverged else loss)


@pytest.mark.parametrize(("reported", "score"), [(math.nan, math.nan), (None, math.nan), ([2], 2)])
@pytest.mark.parametrize("key", ["val_loss", "loss"])
def test_an_iteration_without_a_plain_score_is_no_divergence(trials, key, reported, score):
    def train(config, trial):
        for epoch in trial.epochs(2):
            trial.report({key: 0.5 if epoch else reported})

    rows = trials.of(train, 0, settings={"trial": TrialInfo("a", ".", {key: "min"})}).rows()
    assert [row[key] for row in rows] == pytest.approx([score, 0.5], nan_ok=True)
    assert not any(row["diverged"] for row in rows)


@pytest.mark.parametrize("score", [[1.0, 2.0], "0.3"])
def test_a_score_that_is_no_number_is_refused(trials, score):
    def train(config, trial):
        trial.report(val={"f1": score})

    with pytest.raises(SettingsError, match=r"'val/f1' is .* Report one number"):
        trials.of(train, 0, settings={"trial": TrialInfo("a", ".", {"val/f1": "max"})}).rows()


def test_large_finite_weights_do_not_count(trainer):
    class Large(TrainingOperator):
        def train_batch(self, batch, batch_info):
            self.model[0].weight.data = torch.full((8, 4), 1e38)

    assert not trainer(training_operator_cls=Large).train(1)["diverged"]

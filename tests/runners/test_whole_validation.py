"""Validation code of the user's own gives one process's numbers, however it joins the ranks."""

import functools
import types

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from tests import toys
from tests.contract.subjects import HAS_FSDP, needs_fsdp
from tests.function import scripts
from tests.quick_trainer import begin
from tune_sgd import SettingsError, TrainingOperator
from tune_sgd.training.own_collectives import names_a_collective

VALIDATION = toys.points(23, 1, classes=3)


def rows_of(model, batches):
    with torch.no_grad():
        pairs = [(model(inputs), target) for inputs, target in batches]
    return [torch.cat(each) for each in zip(*pairs, strict=True)]


def no_means(output, target):
    right = (output.argmax(1) == target).sum().item()
    return {"median": output.median().item(), "right": right, "share": right / len(VALIDATION)}


def summed(value):
    total = torch.tensor(float(value))
    if dist.is_initialized():
        dist.all_reduce(total)
    return total.item()


def scoring(score, data=VALIDATION):
    def train(config, trial):
        model, optimizer, loader, _ = scripts.parts(config, trial)
        validation = trial.prepare_eval(DataLoader(data, 5))
        for _ in trial.epochs(2):
            scripts.one_epoch(model, optimizer, loader)
            trial.report(**score(model, validation, trial))

    return train


def assert_as_one_process(trials, train, workers=3, **settings):
    rows = trials.of(train, workers, settings=settings).rows()
    for row, expected in zip(rows, scripts.untouched(train).reports, strict=True):
        assert {key: row[key] for key in expected} == pytest.approx(expected, abs=1e-5)


def as_written(model, loader, trial):
    return no_means(*rows_of(model, loader)) | {"lengths": len(loader)}


def gathering(model, loader, trial):
    output, target = rows_of(model, loader)
    count = trial.gather((target >= 0).sum()).sum()
    each = sum(len(trial.gather(target)) for _, target in loader)
    return no_means(trial.gather(output), trial.gather(target)) | {"count": count, "each": each}


def reducing(model, loader, trial):
    """A total, and a mean that is divided by the world size."""
    return {"total": summed(len(rows_of(model, loader)[1])), "one": summed(1) / trial.world_size}


def test_a_functions_scores_are_those_of_the_whole_set(trials):
    for score in (as_written, gathering, reducing):
        assert_as_one_process(trials, scoring(score))
    stream = scoring(lambda *args: no_means(*rows_of(*args[:2])), toys.Stream(VALIDATION))
    assert_as_one_process(trials, stream)
    if HAS_FSDP:
        assert_as_one_process(trials, scoring(gathering), strategy="fsdp")


def test_shard_validation_splits_it(trials):
    train = scoring(lambda *args: {"most": args[2].gather(rows_of(*args[:2])[1].new_ones(1)).sum()})
    assert trials.of(train, settings={"shard_validation": True}).rows()[0]["most"] == 2


def test_rows_of_the_training_are_joined_after_an_evaluation_too(trials):
    def train(config, trial):
        _, _, loader, validation = scripts.parts(config, trial)
        for _ in trial.epochs(1):
            seen = torch.cat([inputs for inputs, _ in loader])
            list(validation)
            trial.report(rows=len(trial.gather(seen)))

    def counting(config, trial):
        _, _, loader, validation = scripts.parts(config, trial)
        for _ in trial.epochs(1):
            counts = [sum(len(target) for _, target in each) for each in (loader, validation)]
            trial.report(rows=trial.gather(torch.tensor(counts)).sum())

    def unclear(config, trial):
        _, _, loader, validation = scripts.parts(config, trial)
        for _ in trial.epochs(1):
            count = sum((target >= 0).sum() for _, target in loader)
            list(validation)
            trial.gather(count)

    assert_as_one_process(trials, train, 2)
    assert_as_one_process(trials, counting, 2)
    with pytest.raises(SettingsError, match="before the evaluation, or set shard_validation"):
        trials.of(unclear).rows()


def test_a_collective_that_was_not_foreseen_is_refused_with_the_fix(trials):
    hidden = {"join": summed}
    train = scoring(lambda *args: {"total": hidden["join"](len(rows_of(*args[:2])[1]))})
    with pytest.raises(SettingsError, match="shard_validation=True"):
        trials.of(train).rows()
    assert_as_one_process(trials, train, 2, shard_validation=True)


def test_collectives_are_found_through_the_users_helpers():
    class Meter:
        def join(self):
            return summed(1)

    helpers = types.ModuleType("helpers")
    helpers.Meter = Meter
    decorated = torch.no_grad()(summed)
    assert names_a_collective([lambda: helpers.Meter().join()])
    assert names_a_collective([functools.partial(lambda _: decorated(1), 0)])
    assert not names_a_collective([lambda: helpers.Meter()])
    assert not names_a_collective([scoring(gathering)])


def test_torchmetrics_counts_each_sample_once(trials):
    def train(config, trial):
        from torchmetrics import SumMetric

        model, optimizer, loader, validation = scripts.parts(config, trial)
        for _ in trial.epochs(1):
            counts = {name: SumMetric() for name in ("train_seen", "prepared", "plain")}
            for batch in loader:
                scripts.one_epoch(model, optimizer, [batch])
                counts["train_seen"](len(batch[1]))  # Equal on both ranks.
            for name, batches in (("prepared", validation), ("plain", DataLoader(VALIDATION, 5))):
                for _, target in batches:
                    counts[name].update(len(target))
            trial.report(**{name: count.compute() for name, count in counts.items()})

    pytest.importorskip("torchmetrics")
    assert_as_one_process(trials, train, 2)
    assert_as_one_process(trials, train, 2, shard_validation=True)


class OwnLoop(TrainingOperator):
    def validate(self, iterator, info):
        return no_means(*rows_of(self.model, iterator))


class OwnBatch(TrainingOperator):
    reductions = {"right": "sum"}

    def validate_batch(self, batch, batch_info):
        return no_means(self.model(batch[0]), batch[1])


class Reducing(TrainingOperator):
    def validate(self, iterator, info):
        return {"right": self.total(no_means(*rows_of(self.model, iterator))["right"])}

    def total(self, count):
        return summed(count)


@pytest.mark.parametrize(
    "more", [{}, {"virtual_workers": 3}, pytest.param({"strategy": "fsdp"}, marks=needs_fsdp)]
)
def test_an_operators_scores_are_those_of_the_whole_set(trainer, more):
    settings = toys.REGRESSION | more | {"model_creator": toys.classifier, "batch_size": 23}
    settings |= {"data_creator": toys.class_data, "loss_creator": nn.CrossEntropyLoss}
    expected = no_means(*rows_of(toys.initial(toys.classifier), [VALIDATION.tensors]))
    run = trainer(**settings)
    for kind in (OwnLoop, OwnBatch, Reducing):
        begin(run, **settings, num_workers=2, training_operator_cls=kind)
        for prefix, result in (("val_", run.validate()), ("test_", run.evaluate(VALIDATION))):
            assert result[prefix + "samples"] == 23
            for key in ["right"] if kind is Reducing else expected:
                assert result[prefix + key] == pytest.approx(expected[key], abs=1e-6), kind

"""Losses and layers that need the whole batch learn what they do in one process."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from tests import toys
from tests.contract.subjects import HAS_FSDP
from tests.function import scripts
from tests.operator.test_exactness import OwnStep
from tests.quick_trainer import begin
from tune_sgd import TrainingOperator


class Normed(nn.Sequential):
    def __init__(self, config):
        first = nn.Linear(4, 12), nn.Unflatten(1, (3, 2, 2)), nn.BatchNorm2d(3), nn.Tanh()
        second = nn.Flatten(), nn.Linear(12, 5), nn.BatchNorm1d(5, momentum=None, affine=False)
        super().__init__(*first, *second, nn.Linear(5, 3))


def learning(loss_of, make=toys.classifier, batch_size=8):
    """On three ranks the parts are uneven, and the last batch leaves some rank only padding."""

    def train(config, trial):
        model = make(config)
        loader = DataLoader(
            toys.points(5 * batch_size + 4 - 2 * (make is not Normed), 0, 3), batch_size
        )
        model, optimizer, loader = trial.prepare(model, toys.sgd(model, {}), loader)
        for _ in trial.epochs(1):
            for inputs, target in loader:
                optimizer.zero_grad()
                (loss := loss_of(model, inputs, target, trial)).backward()
                optimizer.step()
            trial.report(train_loss=loss)

    return train


def assert_as_one_process(trials, train, workers=3, **settings):
    plain = scripts.untouched(train)
    (row,) = trials.of(train, workers, settings=settings).rows()
    assert row["train_loss"] == pytest.approx(plain.reports[0]["train_loss"], rel=1e-4)
    toys.assert_close(trials.weights(), plain.modules[0], 1e-4)


def contrastive(model, inputs, target, trial):
    a, b = (trial.gather(functional.normalize(model(x))) for x in (inputs, inputs.roll(1, 1)))
    return functional.cross_entropy(a @ b.T / 0.5, torch.arange(len(a)))


def dice(model, inputs, target, trial):
    scores = model(inputs).softmax(1)[:, 1]
    overlap = trial.gather((scores * (target == 1)).sum()).sum()
    return 1 - (2 * overlap + 1) / (trial.gather(scores).sum() + trial.gather(target).sum() + 1)


def summed(model, inputs, target, trial):
    return trial.gather(model(inputs)).square().sum() / 10


def against_all(model, inputs, target, trial):
    """Each rank's loss is its own, and depends on the others' rows."""
    output = model(inputs)
    return (output @ trial.gather(output).T).logsumexp(1).mean()


def plain_loss(model, inputs, target, trial):
    return functional.cross_entropy(model(inputs), target)


def masked(model, inputs, target, trial):
    """Some parts have no sample in the mask, so their own loss is NaN."""
    mask = (target != 1).float() * (inputs[:, 3] > -0.3)
    trial.loss_weight(mask.sum())
    return (
        functional.cross_entropy(model(inputs), target, reduction="none") * mask
    ).sum() / mask.sum()


def recomputed(model, inputs, target, trial):
    output = checkpoint(model, inputs.requires_grad_(), use_reentrant=True)
    return functional.cross_entropy(output, target)


def with_a_copy(model, inputs, target, trial):
    copy.deepcopy(model).eval()(inputs)
    return plain_loss(model, inputs, target, trial)


def test_gather_passes_the_gradient(trials):
    for loss_of in (contrastive, dice, summed, against_all):
        assert_as_one_process(trials, learning(loss_of))
    if HAS_FSDP:
        assert_as_one_process(trials, learning(contrastive), strategy="fsdp")
    assert_as_one_process(trials, learning(against_all), backend="gloo")


def test_a_functions_batch_norm_sees_the_whole_batch(trials):
    for loss_of in (plain_loss, masked, recomputed, with_a_copy, contrastive):
        assert_as_one_process(trials, learning(loss_of, Normed))
    if HAS_FSDP:
        assert_as_one_process(trials, learning(plain_loss, Normed), strategy="fsdp")
    assert_as_one_process(trials, learning(plain_loss, Normed, 50), sync_batch_norm=True)
    for size, setting in ((48, None), (8, False)):
        with pytest.raises(AssertionError):
            assert_as_one_process(
                trials, learning(plain_loss, Normed, size), sync_batch_norm=setting
            )
    assert trials.on_ranks(lambda: functional.batch_norm.__module__) == [functional.__name__] * 3


def test_a_pass_on_one_rank_stalls_no_other_and_changes_no_step(trials):
    def train(config, trial):
        model = Normed(config)
        model, optimizer, loader = trial.prepare(
            model, toys.sgd(model, {}), DataLoader(toys.points(24, 0, 3), 8)
        )
        for _ in trial.epochs(1):
            for inputs, target in loader:
                scripts.one_epoch(model, optimizer, [(inputs, target)])
                if trial.world_rank == 0:
                    with torch.no_grad():
                        model(torch.eye(4))
            trial.report(train_loss=1.0)

    def peeking(model, inputs, target, trial):
        if trial.world_rank:
            model(inputs)
        return plain_loss(model, inputs, target, trial)

    assert_as_one_process(trials, train)
    assert not trials.of(learning(peeking, Normed), 3).rows()[0]["diverged"]


class Peeking(TrainingOperator):
    def compute_loss(self, batch):
        if self.world_rank == 1:
            self.model(batch[0])
        return super().compute_loss(batch)


def test_an_operators_batch_norm_sees_the_whole_batch(trainer):
    settings = toys.REGRESSION | toys.PLAIN | {"num_workers": 3, "batch_size": 11}
    settings |= {"model_creator": toys.batch_norm_mlp}
    batches = DataLoader(toys.points(103), 11)
    expected = toys.plain_training(batches, model_creator=toys.batch_norm_mlp)
    run = trainer(**settings)
    own_step = {"training_operator_cls": OwnStep}
    sharded = [{"strategy": "fsdp"}] if HAS_FSDP else []
    for more in ({}, {"strategy": "ps"}, *sharded, own_step):
        begin(run, **settings, **more).train()
        toys.assert_close(toys.flat(run.get_model()), expected, 1e-4)
    assert not begin(run, **settings, training_operator_cls=Peeking).train()["diverged"]
    on_gloo = trainer(**settings, **toys.BUCKETS, backend="gloo")
    on_gloo.train()
    toys.assert_close(on_gloo, expected, 1e-4)


def test_a_part_whose_targets_are_all_ignored_still_counts_in_the_statistics(trainer):
    data = toys.points(12, classes=3)
    data.tensors[1][:3] = -100
    criterion = nn.CrossEntropyLoss()
    expected = toys.plain_training(DataLoader(data, 6), model_creator=Normed, criterion=criterion)
    settings = toys.REGRESSION | toys.PLAIN | {"model_creator": Normed, "num_workers": 2}
    settings |= {"data_creator": lambda config: data, "loss_creator": nn.CrossEntropyLoss}
    run = trainer(**settings)
    for kind in (TrainingOperator, OwnStep):
        begin(run, **settings, training_operator_cls=kind).train()
        toys.assert_close(run, expected, 1e-4)

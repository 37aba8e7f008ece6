"""checkpoint_frozen=False."""

import copy
import os
from pathlib import Path

import pytest
import torch
from torch import nn

from tests import faults, toys
from tests.quick_trainer import begin
from tune_sgd import CheckpointError, TrainingOperator, load_model

FORMAT_3 = Path(__file__).parent.parent / "data" / "format_3.pt"


def adapted(config):
    """Its backbone is tied, and "pretrained": the same under any seed and torch."""
    first, second = nn.Linear(4, 64), nn.Linear(64, 64, bias=False)
    model = nn.Sequential(first, nn.BatchNorm1d(64), second, nn.Tanh(), copy.copy(second))
    for parameter in model.requires_grad_(False).parameters():
        values = torch.arange(parameter.numel()) * config.get("backbone", 7) % 13
        parameter.copy_((values.view_as(parameter) - 6) / 32)
    return model.extend([nn.Dropout(0.1), nn.Linear(64, 1)])


LIGHT = {"model_creator": adapted, "checkpoint_frozen": False, "config": {"lr": 0.01}}


def stored(trainer, field="models"):
    return [name for name in trainer.state_dict()[field][0] if name.endswith(("weight", "bias"))]


def test_the_file_lacks_the_backbone_and_restores_the_whole_run(trainer, tmp_path):
    run = trainer(**LIGHT)
    run.train(5)
    path, saved = run.save(tmp_path / "run.pt"), toys.weights(run)
    assert stored(run) == ["6.weight", "6.bias"]
    assert run.state_dict()["tune_sgd_format"] == 3
    assert os.path.getsize(path) < 64 * 64 * 4
    assert torch.equal(toys.flat(load_model(path, adapted)), saved)
    assert torch.equal(toys.flat(run.get_model()), saved)
    run.train(5)
    unbroken = toys.weights(run)
    begin(run, **toys.REGRESSION | LIGHT | {"seed": 1}, num_workers=2).restore(path)
    run.train(5)
    assert torch.equal(toys.weights(run), unbroken)


def test_another_backbone_is_an_error_that_changes_nothing(trainer, tmp_path):
    path = trainer(0, **LIGHT).save(tmp_path / "run.pt")
    other = trainer(0, **LIGHT | {"config": {"backbone": 5}})
    before = toys.weights(other)
    with pytest.raises(CheckpointError, match=r"not as they were built then, starting with 0\."):
        other.restore(path)
    assert torch.equal(toys.weights(other), before)
    with pytest.raises(CheckpointError, match="same backbone"):
        load_model(path, lambda config: adapted(config).bfloat16())


class Thawing(TrainingOperator):
    def setup(self, config):
        self.model[1].weight.data.add_(1)

    def train_batch(self, batch, batch_info):
        self.model[0].bias.requires_grad_(self.global_step == 3)
        return super().train_batch(batch, batch_info)


def test_a_weight_that_was_ever_changed_is_kept_and_an_earlier_file_undoes_that(trainer, tmp_path):
    run = trainer(0, **LIGHT, training_operator_cls=Thawing)
    run.train(2)
    early, weights = run.save(tmp_path / "early.pt"), toys.weights(run)
    assert stored(run) == ["1.weight", "6.weight", "6.bias"]
    run.train(3)
    assert stored(run) == ["0.bias", "1.weight", "6.weight", "6.bias"]
    run.restore(early)
    assert torch.equal(toys.weights(run), weights)


class Averaging(TrainingOperator):
    def setup(self, config):
        self.average = copy.deepcopy(self.model).requires_grad_(False)
        self.average[-1].weight.mul_(0.5)

    def inference_model(self):
        return self.average


def test_a_moving_average_leaves_out_the_backbone_too(trainer, tmp_path):
    run = trainer(0, **LIGHT, training_operator_cls=Averaging)
    assert stored(run, "inference") == ["6.weight"]
    (expected,) = run.apply_all_operators(lambda operator: toys.flat(operator.average))
    assert torch.equal(toys.flat(load_model(run.save(tmp_path / "run.pt"), adapted)), expected)


def test_a_recovery_goes_on_from_a_snapshot_without_it(trainer, tmp_path):
    faulty = faults.with_faults(tmp_path, ("train", 5, 1, "kill"), lr=0.01)
    runs = trainer(**LIGHT | faulty, max_retries=1), trainer(**LIGHT)
    assert [[run.train(4)["restarts"] for _ in range(2)] for run in runs] == [[0, 1], [0, 0]]
    assert len(runs[0]._session._recovery.snapshot) < 64 * 64 * 4
    assert torch.equal(*map(toys.weights, runs))


def counting_broadcasts():
    from tune_sgd.distributed.communicator import Communicator

    def broadcast(comm, tensors):
        os.environ["SENT"] = str(int(os.getenv("SENT", "0")) + sum(t.numel() for t in tensors))
        original(comm, tensors)

    original, Communicator.broadcast = Communicator.broadcast, broadcast


def test_only_weights_that_differ_between_the_ranks_are_sent(trainer):
    def by_rank(config):
        model = adapted(config)
        model[0].bias.add_(int(os.environ["RANK"]))
        return model

    run = trainer(**LIGHT | {"model_creator": by_rank}, initialization_hook=counting_broadcasts)
    assert torch.equal(toys.weights(run), toys.flat(toys.initial(adapted)))
    # That bias, and BatchNorm's buffers.
    assert run.apply_all_workers(lambda: os.environ["SENT"]) == [str(64 + 129)] * 2


def test_format_3_still_opens(trainer):
    run = trainer(0, **LIGHT)
    run.restore(FORMAT_3)
    assert run.train(1)["global_step"] == 4
    saved = torch.load(FORMAT_3, weights_only=True)["models"][0]
    assert torch.equal(load_model(FORMAT_3, adapted)[-1].weight, saved["6.weight"])

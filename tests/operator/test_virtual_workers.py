"""virtual_workers=4 on any number of replicas, against four real ones and against a plain loop."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from tests import faults, toys
from tests.quick_trainer import QuickTrainer, begin
from tune_sgd import PyTorchTrainer, SettingsError, TrainingOperator


class Centred(nn.Module):
    """Reads, in training, a buffer that it has just changed by its own part of the batch."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(8))

    def forward(self, inputs):
        self.centre = 0.8 * self.centre + 0.2 * inputs.detach().mean(0)
        return inputs - self.centre


class Net(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.frozen = nn.Linear(4, 8).requires_grad_(False)
        self.body = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Tanh(), Centred())
        self.branch, self.head = nn.Linear(8, 8), nn.Linear(8, 3)
        self.survival = config.get("survival", 1)
        self.double()

    def forward(self, inputs):
        # Random in eval mode too, so that validation's streams count.
        hidden = nn.functional.dropout(self.body(self.frozen(inputs.double())), 0.3, training=True)
        return self.head(
            hidden + self.branch(hidden) if random.random() < self.survival else hidden
        )


class Augmented(Dataset):
    def __init__(self, count, ignored=()):
        self.points, self.ignored = toys.points(count, classes=3), ignored

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        inputs, target = self.points[index]
        noise = torch.randn(4) + random.random() + np.random.rand()
        return inputs + 0.1 * noise, -100 if index in self.ignored else int(target)


def noisy_collate(samples):
    inputs, targets = torch.utils.data.default_collate(samples)
    return inputs + 0.1 * torch.randn_like(inputs), targets


class Watching(TrainingOperator):
    reductions = {"rank": "last", "most": "max"}

    def compute_loss(self, batch):
        return super().compute_loss(batch) * (1 + self.world_rank / self.world_size)

    def loss_weight(self, batch):
        return len(batch[1])

    def train_batch(self, batch, batch_info):
        return super().train_batch(batch, batch_info) | {"norm": self.model.head.weight.norm()}

    def validate_batch(self, batch, batch_info):
        own = {"rank": self.world_rank + torch.rand(()), "most": torch.rand(())}
        return super().validate_batch(batch, batch_info) | own


# The last batch has 5 samples, which BatchNorm leaves to two ranks. Validation's last has 1.
BASE = {
    **toys.REGRESSION,
    "model_creator": Net,
    "data_creator": lambda config: (Augmented(44), Augmented(27)),
    "loss_creator": nn.CrossEntropyLoss,
    "batch_size": 13,
    "sync_batch_norm": False,
    "check": False,  # The running centre is that of a part, on purpose.
}
STREAMS = {"data_creator": lambda config: (toys.Stream(Augmented(44)), toys.Stream(Augmented(27)))}
CASES = {
    "augmentation": {},
    "subprocesses": {"dataloader_config": {"num_workers": 1, "collate_fn": noisy_collate}},
    "tensors, buckets and clipping": {
        "data_creator": toys.class_data,
        "max_grad_norm": 0.3,
        **toys.BUCKETS,
    },
    "a stream": {**STREAMS, "dataloader_config": {"collate_fn": noisy_collate}},
    "whole batches": {
        "data_creator": lambda c: [DataLoader(list(DataLoader(Augmented(44), 13)), None)] * 2,
        "batch_size": None,
    },
    "micro-batches and a server": {"batch_size": 30, "micro_batch_size": 3, "strategy": "ps"},
    "ranks whose targets are all ignored": {
        "data_creator": lambda config: (
            Augmented(44, [*range(4), 8, *range(20, 26)]),
            Augmented(27),
        ),
        "dataloader_config": toys.IN_ORDER,
    },
    "stochastic depth": {"config": {"survival": 0.5}, "find_unused_parameters": True},
    "an operator": {"training_operator_cls": Watching, **toys.BUCKETS},
    "split validation": {"training_operator_cls": Watching, "shard_validation": True},
}


@pytest.fixture(scope="module")
def pools():
    made = {count: QuickTrainer(**toys.REGRESSION, num_workers=count) for count in (0, 2, 3, 4)}
    yield made
    for each in made.values():
        each.shutdown()


def outcome(trainer):
    scores = [toys.scores(trainer.train(steps) | trainer.validate()) for steps in (3, None)]
    return scores, toys.weights(trainer), trainer.predict(toys.points(15))


def assert_same(got, expected):
    assert got[0] == [pytest.approx(each, abs=1e-9) for each in expected[0]]
    torch.testing.assert_close(got[1:], expected[1:], rtol=0, atol=1e-9)


@pytest.mark.parametrize("case", CASES)
def test_any_number_of_replicas_equals_four_real_ones(pools, case):
    def run(count, **settings):
        return outcome(begin(pools[count], **BASE | CASES[case], num_workers=count, **settings))

    real = run(4)
    assert (run(2)[1] - real[1]).abs().max() > 1e-2, "the worker count must matter here"
    for count in pools:
        assert_same(run(count, virtual_workers=4), real)


def test_batch_statistics_are_those_of_each_part(pools):
    model = toys.initial(toys.batch_norm_mlp)
    optimizer = toys.sgd(model, {})
    for inputs, targets in DataLoader(toys.points(36), 12):
        optimizer.zero_grad()
        for part in range(3):
            # The first part's running statistics are the ones that are kept.
            buffers = dict(copy.deepcopy(model).named_buffers()) if part else {}
            outputs = torch.func.functional_call(model, buffers, inputs.chunk(3)[part])
            (nn.functional.mse_loss(outputs, targets.chunk(3)[part]) / 3).backward()
        optimizer.step()
    settings = toys.REGRESSION | toys.PLAIN | {"batch_size": 12, "virtual_workers": 3}
    settings |= {"model_creator": toys.batch_norm_mlp, "data_creator": lambda c: toys.points(36)}
    for count in (0, 2):
        begin(pools[count], **settings, num_workers=count).train()
        toys.assert_close(pools[count], model)


def test_a_run_moves_between_sizes_in_the_middle_of_an_epoch(pools, trainer):
    real = begin(pools[4], **BASE, num_workers=4)
    real.train(7)
    moving = trainer(1, **BASE, virtual_workers=4)
    moving.train(2)
    moving.resize(3)
    moving.train(3)
    resumed = begin(pools[2], **BASE, num_workers=2, virtual_workers=4)
    resumed.load_state_dict(moving.state_dict())
    resumed.train(2)
    toys.assert_close(resumed, toys.weights(real))
    with pytest.raises(SettingsError, match="num_workers=5 is above virtual_workers=4"):
        moving.resize(5)
    assert moving.train(1)["num_workers"] == 3


def test_a_recovery_that_shrinks_the_pool_changes_nothing(pools, trainer, tmp_path, monkeypatch):
    real = begin(pools[4], **BASE, num_workers=4)
    real.train()
    faulty = faults.with_faults(tmp_path, ("train", 2, 2, "kill"))
    shrinking = trainer(3, **BASE, **faulty, virtual_workers=4, max_retries=1, min_workers=2)
    monkeypatch.setattr(shrinking._session.pool, "_start_replacement", lambda slot: None)
    result = shrinking.train()
    assert (result["num_workers"], result["restarts"], faults.fired(tmp_path)) == (2, 1, 1)
    toys.assert_close(shrinking, toys.weights(real))


class OwnStep(TrainingOperator):
    def train_batch(self, batch, batch_info):
        self.compute_loss(batch).backward()
        self.optimizer.step()


class Unpacking(TrainingOperator):
    def train_batch(self, batch, batch_info):
        inputs, targets = batch
        return super().train_batch((2 * inputs, targets), batch_info)


class Idle(TrainingOperator):
    def train_epoch(self, iterator, info):
        return {"batches": sum(1 for _ in iterator)}


def synced(config):
    return nn.SyncBatchNorm.convert_sync_batchnorm(Net(config))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *(({"training_operator_cls": k}, "Move that work") for k in (OwnStep, Unpacking, Idle)),
        ({"model_creator": synced}, "SyncBatchNorm needs all ranks' parts"),
        ({"sync_batch_norm": True}, "without sync_batch_norm"),
        ({"loss_creator": lambda c: nn.CrossEntropyLoss(reduction="sum")}, "reduction='sum'"),
    ],
)
def test_what_cannot_take_turns_is_refused_on_one_replica_too(trainer, settings, message):
    with pytest.raises(SettingsError, match=message):
        trainer(0, **BASE | settings, virtual_workers=4).train()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_workers": 3, "virtual_workers": 2}, "num_workers=3 is above virtual_workers=2"),
        ({"max_workers": 3, "virtual_workers": 2}, "max_workers=3 is above virtual_workers=2"),
        ({"num_workers": 3, "max_workers": 2}, "max_workers=2 is below num_workers=3"),
        ({"num_workers": 0, "max_workers": 2}, "max_workers=2 needs num_workers=1"),
        ({"virtual_workers": 2, "shard_data": False}, "virtual_workers cannot be used with shard"),
        ({"max_workers": 2, "shard_data": False}, "max_workers cannot be used with shard"),
    ],
)
def test_settings_that_contradict_each_other_are_refused_at_once(settings, message):
    with pytest.raises(SettingsError, match=message):
        PyTorchTrainer.as_trainable(**toys.REGRESSION, **settings)

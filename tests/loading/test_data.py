import dataclasses
import itertools
import os
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Sampler,
    Subset,
    TensorDataset,
    WeightedRandomSampler,
    default_collate,
    get_worker_info,
    random_split,
)

from tests import toys
from tests.toys import PLAIN, Stream, assert_close, plain_training, points, weights
from tune_sgd import SettingsError, TrainingOperator
from tune_sgd.utils.serialization import Serialized


class Recorder(TrainingOperator):
    """Notes the samples that count in each step. A sample is its own index."""

    def setup(self, config):
        self.seen = []

    def train_batch(self, batch, batch_info):
        self.seen.append(batch.tolist() if self._tune_sgd.state.step.samples else [])

    validate_batch = train_batch


def global_batches(run):
    ranks = run.apply_all_operators(lambda operator: operator.seen)
    return [list(itertools.chain(*step)) for step in zip(*ranks, strict=True)]


def go_on(run, earlier):
    """Restores, and forgets the samples that the earlier run's operators had noted."""
    run.load_state_dict(earlier.state_dict())
    run.apply_all_operators(lambda operator: operator.seen.clear())


@pytest.fixture
def record(trainer):
    def make(data, num_workers=2, **settings):
        creator = data if callable(data) else lambda config: data
        return trainer(
            num_workers, data_creator=creator, training_operator_cls=Recorder, **settings
        )

    return make


class SelfSharding(IterableDataset):
    """Splits itself among loader subprocesses, and shuffles with the global generator."""

    def __iter__(self):
        worker = get_worker_info()
        items = list(range(23))[worker.id :: worker.num_workers] if worker else list(range(23))
        while items:
            yield items.pop(random.randrange(len(items)))


def test_each_epoch_has_its_own_order_at_any_worker_count(record):
    runs = [record(range(10), num_workers, batch_size=4) for num_workers in (0, 3)]
    for run in runs:
        run.train(6)
    batches = global_batches(runs[0])
    assert batches == global_batches(runs[1])
    assert [len(batch) for batch in batches] == [4, 4, 2, 4, 4, 2]
    first, second = (list(itertools.chain(*epoch)) for epoch in (batches[:3], batches[3:]))
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second


@pytest.mark.parametrize(
    "loader",
    [
        lambda: DataLoader(range(11), 4),
        lambda: DataLoader(range(11), 4, drop_last=True),
        lambda: DataLoader(range(11), 3, sampler=[9, 9, 2, 5, 0]),
        lambda: DataLoader(range(11), batch_sampler=[[3], [1, 4, 1, 5], [9, 2]]),
        lambda: DataLoader(range(11), 4, collate_fn=lambda items: default_collate(items) * 10),
        lambda: DataLoader(range(11), 4, num_workers=2, persistent_workers=True),
        lambda: DataLoader(torch.arange(11), None, sampler=BatchSampler(range(11), 4, False)),
        lambda: DataLoader(Stream(range(11)), 4),
        lambda: DataLoader(Stream(range(11)), 4, drop_last=True),
        lambda: DataLoader(Stream(range(11)), 4, num_workers=2),
        lambda: DataLoader(Stream(torch.arange(12).split(5)), batch_size=None),
    ],
)
def test_the_users_loader_decides_the_batches(record, loader):
    run = record(lambda config: loader())
    run.train()
    run.train()
    assert global_batches(run) == [batch.tolist() for batch in loader()] * 2


class OwnGenerator(Sampler):
    def __init__(self):
        self.rng = np.random.default_rng()

    def __iter__(self):
        return iter(self.rng.choice(3, 8))


@pytest.mark.parametrize(
    "sampler", [lambda: WeightedRandomSampler([1, 1, 1, 0, 0], 8), OwnGenerator]
)
def test_a_random_sampler_is_seeded_alike_on_all_ranks(record, sampler):
    runs = [record(lambda _: DataLoader(range(5), 8, sampler=sampler()), n) for n in (0, 2)]
    for run in runs:
        run.train(2)
    first, second = global_batches(runs[0])
    assert global_batches(runs[1]) == [first, second]
    assert first != second
    assert set(first + second) == {0, 1, 2}


def test_dataloader_config_orders_only_the_training_data(trainer):
    run = trainer(batch_size=6, dataloader_config={"shuffle": False, "drop_last": True})
    assert run.train()["train_samples"] == 102
    assert run.validate()["val_samples"] == 7
    assert run.validate(1)["val_samples"] == 6


def test_a_stream_equals_plain_pytorch(trainer):
    run = trainer(3, data_creator=lambda _: (Stream(points(103)), Stream(points(1))), batch_size=6)
    assert run.train()["train_samples"] == 103
    assert_close(run, plain_training())
    assert run.validate()["val_samples"] == 1


@pytest.mark.parametrize("long_rank", [0, 1])
def test_streams_of_five_and_three_batches_end_together(trainer, long_rank):
    long, short = points(10), points(6, seed=1)

    def own_stream(config):
        return DataLoader(Stream(long if dist.get_rank() == long_rank else short), 2)

    run = trainer(data_creator=own_stream, shard_data=False)
    results = [run.train(), run.train()]
    assert [(r["train_batches"], r["train_samples"], r["batch_size"]) for r in results] == [
        (5, 16, 4)
    ] * 2
    batches = [
        [torch.cat(pair) for pair in zip(long[i : i + 2], short[i : i + 2], strict=True)]
        for i in range(0, 10, 2)
    ]
    assert_close(run, plain_training(batches, epochs=2))


def test_a_padding_batch_leaves_no_trace_in_the_buffers(trainer):
    run = trainer(
        model_creator=toys.batch_norm_mlp,
        data_creator=lambda config: DataLoader(points(10 if dist.get_rank() else 6), 2),
        shard_data=False,
    )
    run.train()
    assert run.get_model()[1].num_batches_tracked == 3


@pytest.mark.parametrize(
    "data", [range(23), SelfSharding(), DataLoader(SelfSharding(), num_workers=2)]
)
def test_steps_go_on_where_the_last_call_stopped(record, data):
    whole, parts = record(data, batch_size=4), record(data, batch_size=4)
    whole.train(), whole.train()
    results = [parts.train(2), parts.train(), parts.train(1), parts.train(5)]
    assert [(r["epoch"], r["global_step"]) for r in results] == [(0, 2), (1, 6), (1, 7), (2, 12)]
    assert global_batches(parts) == global_batches(whole)


@pytest.mark.parametrize(
    "data", [range(23), SelfSharding(), DataLoader(SelfSharding(), num_workers=2)]
)
@pytest.mark.parametrize(("num_workers", "batch_size"), [(2, 4), (3, 5)])
def test_a_restore_in_an_epoch_skips_and_repeats_nothing(record, data, num_workers, batch_size):
    first = record(data, batch_size=4)
    first.train(3)
    second = record(data, num_workers, batch_size=batch_size)
    go_on(second, first)
    assert second.train()["batch_size"] == batch_size
    rest = global_batches(second)
    assert sorted(itertools.chain(*global_batches(first), *rest)) == list(range(23))
    assert len(rest[0]) == batch_size
    if batch_size == 4:
        first.train()
        assert rest == global_batches(first)[3:]


def test_data_per_rank_resumes_on_each_rank(record):
    def own(config):
        return DataLoader(
            Stream(range(100 * dist.get_rank(), 100 * dist.get_rank() + 5 + 4 * dist.get_rank())), 2
        )

    first, second, other = (record(own, n, shard_data=False) for n in (2, 2, 3))
    first.train(4)
    go_on(second, first)
    assert second.train()["epoch"] == 1
    assert global_batches(second) == [[108]]
    other.load_state_dict(first.state_dict())
    assert other.train()["train_samples"] == 5 + 9 + 13


def test_a_larger_batch_with_drop_last_may_leave_nothing_of_an_epoch(record):
    first, second = (
        record(range(10), batch_size=n, dataloader_config={"drop_last": True}) for n in (2, 5)
    )
    first.train(4)
    second.load_state_dict(first.state_dict())
    result = second.train()
    assert (result["epoch"], result["train_samples"]) == (2, 10)


def test_tensors_are_indexed_a_batch_at_a_time(trainer):
    def subset(config):
        def refuse(self, index):
            raise AssertionError("indexed by the sample")

        TensorDataset.__getitem__ = refuse
        return Subset(Subset(points(120), range(119, -1, -1)), list(range(119, 16, -1)))

    run = trainer(data_creator=subset, **PLAIN)
    run.train()
    assert_close(run, plain_training(DataLoader(Subset(points(120), range(103)), 6)))


def test_a_tensor_dataset_with_its_own_getitem_is_honoured(record):
    class Doubled(TensorDataset):
        def __getitem__(self, index):
            return 2 * self.tensors[0][index]

    run = record(Subset(Doubled(torch.arange(4)), [3, 1]), **PLAIN)
    run.train()
    assert global_batches(run) == [[6, 2]]


def test_data_seed_alone_decides_a_random_split(record):
    def split(config):
        return random_split(range(20), [6, 14])[0]

    runs = [record(split, **PLAIN, **s) for s in ({"seed": 1}, {"seed": 2}, {"data_seed": 1})]
    for run in runs:
        run.train()
    first, second, third = map(global_batches, runs)
    assert first == second != third


def test_loader_subprocesses_do_the_loading_and_seed_each_batch(record):
    class Noisy(Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return torch.tensor([os.getpid(), np.random.randint(1e6), random.randrange(10**6)])

    runs = [record(Noisy(), batch_size=2, dataloader_config={"num_workers": n}) for n in (0, 2)]
    for run in runs:
        run.train(8)
    here, apart = (torch.tensor(global_batches(run)).view(-1, 3) for run in runs)
    assert not set(apart[:, 0].tolist()) & set(runs[1].apply_all_workers(os.getpid))
    assert torch.equal(here[:, 1:], apart[:, 1:])
    assert len(apart[:, 1:].unique()) == 32


@pytest.mark.parametrize(
    "read", [lambda c: c["lr"], lambda c: c.get("lr", 0), lambda c: dict(**c), lambda c: "lr" in c]
)
def test_data_keys_refuses_a_hyperparameter_that_it_does_not_name(trainer, read):
    def data(config):
        assert (config["crop"], config.get("absent", 5)) == (1, 5)
        read(config)
        return points(4)

    with pytest.raises(SettingsError, match=r"read the hyperparameter 'lr'.*data_keys"):
        trainer(0, data_creator=data, data_keys=["crop"], config={"crop": 1, "lr": 0.1})


def test_the_model_sees_what_data_creator_adds_to_the_config(trainer):
    def data(config):
        config["width"] = 3
        return points(4)

    assert trainer(0, data_creator=data, data_keys=()).get_model()[0].out_features == 3


class Unrepeatable(Sampler):
    calls = 0

    def __iter__(self):
        self.calls += 1
        return iter([self.calls, 0])


class Endless(Sampler):
    def __len__(self):
        return 4

    def __iter__(self):
        return itertools.repeat(0)


class OwnIter(DataLoader):
    def __iter__(self):
        return iter([])


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (lambda _: points(0), {}, "training dataset is empty"),
        (lambda _: (points(4), points(0)), {}, "validation dataset is empty"),
        (lambda _: Stream([]), {}, "gave no batch"),
        (lambda _: DataLoader(points(3), 4, drop_last=True), {}, "drop_last=True"),
        (lambda _: None, {}, r"returned \(NoneType\). Expected train or"),
        (lambda _: points(4).tensors, {}, "TensorDataset"),
        (lambda _: (points(4),) * 3, {}, "Expected train or"),
        (lambda _: iter([]), {}, "IterableDataset"),
        (lambda _: points(8 + dist.get_rank()), {}, r"lengths \[8, 9\].*shard_data=False"),
        (lambda _: Stream(points(8, dist.get_rank())), {}, "splits itself by rank"),
        (lambda _: Stream(points(4 * dist.get_rank())), {"shard_data": False}, "gave no batch"),
        (lambda _: DataLoader(d := points(8), sampler=DistributedSampler(d)), {}, "cut .* twice"),
        (lambda _: DataLoader(points(8), sampler=Unrepeatable()), {}, "two orders"),
        (lambda _: DataLoader(points(8), sampler=Endless()), {}, "does not end"),
        (lambda _: OwnIter(points(8)), {}, "its own __iter__"),
        (lambda _: DataLoader(points(8), batch_sampler=[[0]]), {"batch_size": 4}, "batch sampler"),
        (lambda _: Stream(points(8)), {"dataloader_config": {"shuffle": True}}, "its own order"),
    ],
)
def test_data_that_cannot_be_read_exactly_is_refused(trainer, data, settings, message):
    with pytest.raises(SettingsError, match=message):
        trainer(data_creator=data, **settings).train()


def test_validating_without_data_leaves_the_trainer_working(trainer):
    run = trainer(data_creator=lambda config: points(103), **PLAIN)
    run.train(4)
    with pytest.raises(SettingsError, match="no validation data"):
        run.validate()
    run.train()
    assert_close(weights(run), plain_training())


def test_worker_init_fn_gets_the_users_dataset(record):
    class Opened(Dataset):
        value = 0

        def __len__(self):
            return 2

        def __getitem__(self, index):
            return self.value

    def init(worker_id):
        get_worker_info().dataset.value = 5

    run = record(Opened(), dataloader_config={"num_workers": 1, "worker_init_fn": init})
    run.train()
    assert global_batches(run) == [[5, 5]]


def test_kept_data_does_not_hide_a_hyperparameter_that_comes_later(trainer):
    run = trainer(0, data_creator=lambda config: points(config.get("count", 4)), data_keys=())
    later = (Serialized.of({"count": 9}, "config"),)
    run._session.begin(dataclasses.replace(run._session.spec, configs=later))
    with pytest.raises(SettingsError, match="read the hyperparameter 'count'"):
        run.train()

"""Models that are mostly trained on GPUs: with SyncBatchNorm, and compiled."""

import pytest
import torch
from torch import nn
from torch.distributed.nn.functional import all_reduce
from torch.utils.data import DataLoader

from tests import toys


class SyncBatchNormOnCpu(nn.Module):
    """As torch's, which runs on GPUs only: a collective in each pass, forward and backward."""

    def __init__(self, width):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, inputs):
        own = torch.stack([each.sum(0) for each in (torch.ones_like(inputs), inputs, inputs**2)])
        count, total, squares = all_reduce(own)
        mean = total / count
        return (inputs - mean) / (squares / count - mean**2 + 1e-5).sqrt() * self.weight + self.bias


def take_it_for_torchs():
    """DDP would refuse a real subclass on the CPU, so only tune_sgd takes it for one."""
    from tune_sgd.strategies import sync_batch_norm

    stand_in = {"SyncBatchNorm": SyncBatchNormOnCpu, "ModuleList": nn.ModuleList}
    sync_batch_norm.nn = type("nn", (), stand_in)


def normalized(norm):
    return lambda config: nn.Sequential(nn.Linear(4, 8), norm(8), nn.Tanh(), nn.Linear(8, 1))


SYNCED = {
    "check": False,  # It would not take the stand-in for a BatchNorm.
    "model_creator": normalized(SyncBatchNormOnCpu),
    "initialization_hook": take_it_for_torchs,
    "dataloader_config": toys.IN_ORDER,
    "timeout_s": 10,
}


@pytest.mark.parametrize("exchange", [{}, toys.BUCKETS, {"strategy": "ps"}])
def test_sync_batch_norm_equals_one_process_on_uneven_parts_and_padding(trainer, exchange):
    # The last batch has 3 samples for the 4 ranks.
    run = trainer(4, batch_size=10, **SYNCED, **exchange)
    run.train()
    whole = normalized(lambda width: nn.BatchNorm1d(width, track_running_stats=False))
    toys.assert_close(run, toys.plain_training(DataLoader(toys.points(103), 10), 1, whole), 1e-4)


def test_sync_batch_norm_gets_equally_many_micro_batches_on_all_ranks(trainer):
    # Parts of 5 and 4 samples would be cut into 2 and 1.
    run = trainer(2, batch_size=9, micro_batch_size=4, **SYNCED)
    run.train(3)
    model = toys.initial(normalized(lambda width: nn.BatchNorm1d(width, track_running_stats=False)))
    optimizer = toys.sgd(model, {})
    for inputs, target in list(DataLoader(toys.points(103), 9))[:3]:
        optimizer.zero_grad()
        for rows in ([0, 1, 2, 5, 6], [3, 4, 7, 8]):
            (nn.functional.mse_loss(model(inputs[rows]), target[rows]) * len(rows) / 9).backward()
        optimizer.step()
    toys.assert_close(run, model, 1e-4)


def test_a_compiled_model_is_split_at_the_buckets_so_that_its_exchange_overlaps(trainer):
    def wide(config):
        return nn.Sequential(*map(nn.Linear, [4, 600, 600, 600], [600, 600, 600, 1]))

    def compiled(config):
        def backend(graph, inputs):
            config.setdefault("graphs", []).append(None)
            return graph

        return torch.compile(wide(config), backend=backend)

    settings = {"grad_shard_bytes": 2**20, "config": {"lr": 1e-3}, **toys.PLAIN}
    run = trainer(model_creator=compiled, backend="gloo", **settings)
    run.train(4)
    assert min(run.apply_all_operators(lambda operator: len(operator.config["graphs"]))) > 1
    batches = list(DataLoader(toys.points(103), 6))[:4]
    toys.assert_close(run, toys.plain_training(batches, 1, wide, config={"lr": 1e-3}))

"""A loop with places to plug code in, and the check on a warm pool of plain processes."""

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from tune_sgd.checks.running import run_check
from tune_sgd.checks.search import Search

_draws = torch.Generator().manual_seed(1)
_x = torch.randn(200, 6, generator=_draws)
_y = (_x[:, 0] + torch.randn(200, generator=_draws) > 0).long()
_by_class = _y[100:].argsort(stable=True) + 100
TRAIN = TensorDataset(_x[:100], _y[:100])
VALIDATION = TensorDataset(_x[_by_class], _y[_by_class])


def mlp():
    return nn.Sequential(
        nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 2)
    )


def mean_loss(model, x, y):
    return cross_entropy(model(x), y)


def step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def prepared(config, trial, make=mlp, data=TRAIN):
    model = make()
    optimizer = torch.optim.Adam(model.parameters(), config.get("lr", 0.01))
    return trial.prepare(model, optimizer, DataLoader(data, 12, shuffle=True))


def val_loss(model):
    with torch.no_grad():
        return mean_loss(model.eval(), *VALIDATION.tensors).item()


def loop(loss=mean_loss, after_epoch=None, make=mlp, data=TRAIN):
    """`after_epoch(config, trial, model)` may return further metrics."""

    def train(config, trial):
        model, optimizer, loader = prepared(config, trial, make, data)
        for _ in trial.epochs(4):
            model.train()
            for x, y in loader:
                step(optimizer, loss(model, x, y))
            more = after_epoch and after_epoch(config, trial, model)
            trial.report(val_loss=val_loss(model), **more or {})

    return train


def finding(trials, comparison, searched=None, config=None):
    """One comparison's, for the trial that `trials` has just begun."""
    (found,) = run_check(trials.session, [comparison], Search(searched or {}), config or {})
    return found

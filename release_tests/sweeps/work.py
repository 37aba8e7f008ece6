"""The work that every contender does: an MLP or a CNN under SGD, at a list of rates."""

import argparse
import json
from pathlib import Path

import models
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

BATCH = 64
WORKERS = 2


def arguments(*flags):
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path, help="holds data.pt, and takes the results")
    parser.add_argument("--trials", type=int, required=True)
    parser.add_argument("--epochs", type=int, required=True)
    parser.add_argument("--target", type=float, default=2, help="ends the sweep at this accuracy")
    parser.add_argument("--draw", type=int, help="the seed of random rates, in place of a grid")
    for flag in flags:
        parser.add_argument(flag, action="store_true")
    return parser.parse_args()


def rates(args):
    if args.draw is None:
        return torch.linspace(0.005, 0.05, args.trials, dtype=torch.float64).tolist()
    draws = torch.rand(args.trials, generator=torch.Generator().manual_seed(args.draw))
    return (10 ** (-4 + 3 * draws)).tolist()


def tune_stopper(args):
    from ray import tune

    class AtTarget(tune.Stopper):
        best = 0.0

        def __call__(self, trial_id, result):
            self.best = max(self.best, result["val_accuracy"])
            return result["training_iteration"] >= args.epochs

        def stop_all(self):
            return self.best >= args.target

    return AtTarget()


def load(folder):
    """The training and the validation data."""
    return tuple(TensorDataset(*part) for part in torch.load(folder / "data.pt", mmap=True))


def make_model(folder):
    inputs = load(folder)[0].tensors[0]
    if inputs.ndim == 4:
        return models.small_cnn()
    return nn.Sequential(nn.Linear(inputs.shape[1], 256), nn.ReLU(), nn.Linear(256, 10))


def make_optimizer(model, config):
    return torch.optim.SGD(model.parameters(), config["lr"], momentum=0.9)


def hand_in(folder, accuracies):
    (folder / "accuracies.json").write_text(json.dumps(list(accuracies)))


def sliced(data, seed, shuffle):
    """This rank's batches, taken from the tensors at once: much faster than a DataLoader."""
    generator = torch.Generator().manual_seed(seed)
    order = torch.randperm(len(data), generator=generator) if shuffle else torch.arange(len(data))
    own = order[: len(data) // WORKERS * WORKERS][dist.get_rank() :: WORKERS]
    return ([t.index_select(0, rows) for t in data.tensors] for rows in own.split(BATCH // WORKERS))


def train_alone(folder, data, config, epochs):
    """The loop of a peer that gives each trial one process. Yields each epoch's accuracy."""
    (inputs, targets), validation = (part.tensors for part in data)
    model = make_model(folder)
    optimizer = make_optimizer(model, config)
    for _ in range(epochs):
        for rows in torch.randperm(len(inputs)).split(BATCH):
            optimizer.zero_grad()
            scores = model(inputs.index_select(0, rows))
            nn.functional.cross_entropy(scores, targets.index_select(0, rows)).backward()
            optimizer.step()
        with torch.no_grad():
            batches = zip(*(each.split(BATCH) for each in validation), strict=True)
            correct = sum((model(images).argmax(1) == labels).sum() for images, labels in batches)
        yield correct.item() / len(validation[1])


def loaded(data, seed, shuffle):
    sampler = DistributedSampler(data, shuffle=shuffle)
    sampler.set_epoch(seed)
    return DataLoader(data, BATCH // WORKERS, sampler=sampler)


def train_by_hand(model, data, config, epochs, batches=sliced):
    """The peers' loop, on a model in DDP. Yields each epoch's validation accuracy."""
    train, validation = data
    optimizer = make_optimizer(model, config)
    for epoch in range(epochs):
        # Each trial has orders of its own, so that their luck averages out over the sweep.
        seed = round(config["lr"] * 1e6) + epoch
        for inputs, targets in batches(train, seed, shuffle=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
        counts = torch.zeros(2)
        with torch.no_grad():
            for inputs, targets in batches(validation, seed, shuffle=False):
                counts[0] += (model.module(inputs).argmax(1) == targets).sum()
                counts[1] += len(targets)
        dist.all_reduce(counts)
        yield (counts[0] / counts[1]).item()

"""A step of the user's own loop beside the operator's, on the Fashion-MNIST MLP.

The two take turns, 50 steps each, and ratios are taken within each round.
"""

import statistics

import common
import fashion_mnist
import models
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.trials import Trials, spec_of
from tune_sgd.runners.operator.settings import OperatorSettings

ROUNDS, STEPS = 101, 50
BATCH = 64


def load():
    return fashion_mnist.load(fashion_mnist.locate(), "train")


def make_model(config):
    return models.mlp(784, 256, 10)


def make_optimizer(model, config):
    return torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)


def train(config, trial):
    model, loader = make_model(config), DataLoader(trial.cached(load), BATCH, shuffle=True)
    model, optimizer, loader = trial.prepare(model, make_optimizer(model, config), loader)
    for _ in trial.epochs():
        for images, labels in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            if (trial.global_step + 1) % STEPS == 0:
                trial.report(train_loss=loss)


def contest(workers, backend):
    spec = spec_of(
        OperatorSettings,
        model_creator=make_model,
        data_creator=lambda config: load(),
        optimizer_creator=make_optimizer,
        loss_creator=nn.CrossEntropyLoss,
        batch_size=BATCH,
        steps_per_iteration=STEPS,
        num_workers=workers,
        backend=backend,
    )
    both = Trials().start(spec), Trials().of(train, workers, settings={"backend": backend})
    try:
        rounds = [[each.rows(1)[0] for each in both] for _ in range(1 + ROUNDS)][1:]
    finally:
        for each in both:
            each.close()
    times = [[1000 * row["time_train_s"] / STEPS for row in rows] for rows in rounds]
    ratio = statistics.median(function / operator for operator, function in times)
    return [workers, backend, *map(statistics.median, zip(*times, strict=True)), ratio]


if __name__ == "__main__":
    rows = [contest(1, "auto"), contest(2, "auto"), contest(2, "gloo")]
    common.print_table(["workers", "backend", "operator, ms", "function, ms", "ratio"], rows)
    for workers, backend, *_, ratio in rows:
        common.target(f"function / operator, {workers} on {backend}", ratio, most=1.1)
    common.finish()

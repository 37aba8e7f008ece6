"""A sweep reaches 0.916, Fashion-MNIST's published accuracy for two convolutions with pooling.

It picks on 5,000 images held out of the training set, and scores once on the test set.
"""

import argparse
import math
import tempfile

import common
import fashion_mnist
import torch
from ray import tune
from torch import nn
from torch.utils.data import random_split

from tune_sgd import PyTorchTrainer, load_experiment

EPOCHS, BATCH, TRAIN = 8, 128, 55_000


def make_model(config):
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Dropout(config["dropout"]), nn.Linear(64 * 7 * 7, 256), nn.ReLU()),
        *(nn.Dropout(config["dropout"]), nn.Linear(256, 10)),
    ).to(memory_format=torch.channels_last)  # Pooling is several times as fast in this order.


def make_scheduler(optimizer, config):
    steps = EPOCHS * math.ceil(TRAIN / BATCH)
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, config["lr"], steps, pct_start=0.15)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a folder with Fashion-MNIST")
    folder = fashion_mnist.locate(parser.parse_args().data)
    common.start_ray(num_cpus=3)
    trainable = PyTorchTrainer.as_trainable(
        model_creator=make_model,
        data_creator=lambda config: random_split(
            fashion_mnist.load(folder, "train"), [TRAIN, 5000]
        ),
        data_keys=(),
        optimizer_creator=lambda model, config: torch.optim.AdamW(model.parameters(), fused=True),
        loss_creator=nn.CrossEntropyLoss,
        scheduler_creator=make_scheduler,
        scheduler_step_freq="batch",
        batch_size=BATCH,
        num_workers=2,
        seed=0,
    )
    with tempfile.TemporaryDirectory() as storage:
        analysis = tune.run(
            trainable,
            config={"lr": tune.grid_search([4e-3, 1e-3]), "dropout": tune.grid_search([0.25, 0.5])},
            metric="val_accuracy",
            mode="max",
            scheduler=tune.schedulers.ASHAScheduler(max_t=EPOCHS, grace_period=2),
            checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=1),
            reuse_actors=True,
            storage_path=storage,
            verbose=0,
        )
        sweep = load_experiment(analysis)
        print(sweep.trials[["config/lr", "config/dropout", "epoch", "val_accuracy"]])
        model = sweep.best_model(make_model)
    images, labels = fashion_mnist.load(folder, "t10k").tensors
    with torch.no_grad():
        guesses = torch.cat([model(part).argmax(1) for part in images.split(500)])
    common.require("test accuracy", (guesses == labels).double().mean().item(), least=0.916)
    common.finish()


if __name__ == "__main__":
    main()

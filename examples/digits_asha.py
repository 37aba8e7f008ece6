"""An ASHA sweep on scikit-learn's digits, in which every trial trains on two replicas."""

import os

import torch
from ray import tune
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset, random_split

from tune_sgd import PyTorchTrainer, load_experiment, loggers

images, labels = load_digits(return_X_y=True)
digits = TensorDataset(torch.tensor(images / 16).float(), torch.tensor(labels))
train, validation, test = random_split(digits, [0.6, 0.2, 0.2], torch.Generator().manual_seed(0))


def make_model(config):
    return nn.Sequential(nn.Linear(64, config["width"]), nn.ReLU(), nn.Linear(config["width"], 10))


trainable = PyTorchTrainer.as_trainable(
    model_creator=make_model,
    data_creator=lambda config: (train, validation),
    optimizer_creator=lambda model, config: torch.optim.Adam(model.parameters(), config["lr"]),
    loss_creator=nn.CrossEntropyLoss,
    batch_size=64,
    seed=0,
    num_workers=2,
    coordinator_cpus=0,  # so that two replicas fit on two cores
)
analysis = tune.run(
    trainable,
    config={
        "lr": tune.grid_search([0.03, 0.01, 0.003, 0.001]),
        "width": tune.grid_search([128, 32, 512]),
    },
    metric="val_loss",
    mode="min",
    scheduler=tune.schedulers.ASHAScheduler(max_t=30, grace_period=3),
    checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=1),
    callbacks=loggers(),
    storage_path=os.path.abspath("results"),
    name="digits",
    reuse_actors=True,
    verbose=0,
)

sweep = load_experiment(analysis)
print(sweep.trials[["trial_id", "config/lr", "config/width", "epoch", "val_loss", "val_accuracy"]])
print("Best config:", sweep.best_config())
inputs, targets = test[:]
predictions = sweep.best_model(make_model)(inputs).argmax(1)
print(f"Test accuracy: {(predictions == targets).float().mean():.1%}")
print(f"Curves: tensorboard --logdir {analysis.experiment_path}")

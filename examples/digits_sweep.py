"""A search by budget on scikit-learn's digits, in which every trial trains on two replicas."""

import torch
from ray import tune
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset, random_split

from tune_sgd import PyTorchTrainer, sweep

images, labels = load_digits(return_X_y=True)
digits = TensorDataset(torch.tensor(images / 16).float(), torch.tensor(labels))
train, validation, test = random_split(digits, [0.6, 0.2, 0.2], torch.Generator().manual_seed(0))

trainable = PyTorchTrainer.as_trainable(
    lambda config: nn.Sequential(nn.Linear(64, n := config["width"]), nn.ReLU(), nn.Linear(n, 10)),
    data_creator=lambda config: (train, validation),
    optimizer_creator=lambda model, config: torch.optim.Adam(model.parameters(), config["lr"]),
    loss_creator=nn.CrossEntropyLoss,
    num_workers=2,
)
space = {"lr": tune.loguniform(1e-3, 0.03), "width": tune.choice([32, 128, 512]), "batch_size": 64}
epochs = {"max_iterations": 20, "budget": 100}  # of one trial, and of all together
experiment = sweep(trainable, space, path="results/digits", metric="val_loss", seed=0, **epochs)

with experiment.best_trainer(trainable, num_workers=0) as winner:
    print(f"Test accuracy: {winner.evaluate(test)['test_accuracy']:.1%}")

"""An ordinary training script for Fashion-MNIST, under population-based training."""

import argparse

import fashion_mnist
import torch
from ray import tune
from torch import nn
from torch.utils.data import DataLoader, random_split

import tune_sgd


def make_model(config):
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 16, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Dropout(config["dropout"]), nn.Linear(16 * 5 * 5, 10)),
    )


def load_data(folder, samples):
    data = fashion_mnist.load(folder, "train")
    return random_split(data, [samples, 5_000, 55_000 - samples])[:2]


@torch.no_grad()
def accuracy(model, loader):
    model.eval()
    correct = sum((model(images).argmax(1) == labels).sum() for images, labels in loader)
    return correct.item() / len(loader.dataset)


def train(config, trial):
    train_set, val_set = trial.cached(load_data, config["folder"], config["samples"])
    loader = DataLoader(train_set, config["batch_size"], shuffle=True)
    val_loader = trial.prepare_eval(DataLoader(val_set, 500))
    model = make_model(config)
    optimizer = torch.optim.AdamW(model.parameters(), config["lr"])
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, config["epochs"])
    model, optimizer, scheduler, loader = trial.prepare(model, optimizer, scheduler, loader)
    for _ in trial.epochs(config["epochs"]):
        model.train()
        for images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        trial.report(val_accuracy=accuracy(model, val_loader))
        scheduler.step()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a folder with the data set's four .gz files")
    parser.add_argument("--population", type=int, default=4)
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--samples", type=int, default=55_000, help="training images")
    parser.add_argument("--storage", help="where Tune keeps the results")
    args = parser.parse_args(argv)

    folder = fashion_mnist.locate(args.data)
    space = {
        "lr": tune.loguniform(1e-3, 3e-2),
        "dropout": tune.uniform(0, 0.5),
        "batch_size": tune.choice([64, 128, 256]),
    }
    tune_sgd.init()
    analysis = tune.run(
        tune_sgd.as_trainable(train, num_workers=2, coordinator_cpus=0),
        config=space | {"folder": str(folder), "samples": args.samples, "epochs": args.epochs},
        scheduler=tune_sgd.PopulationBasedTraining(hyperparam_mutations=space),
        metric="val_accuracy",
        mode="max",
        num_samples=args.population,
        storage_path=args.storage,
        verbose=0,
    )

    model = tune_sgd.load_experiment(analysis).best_model(make_model)
    score = accuracy(model, DataLoader(fashion_mnist.load(folder, "t10k"), 500))
    print(f"Test accuracy: {score:.1%}\nResults: {analysis.experiment_path}")
    return score


if __name__ == "__main__":
    main()

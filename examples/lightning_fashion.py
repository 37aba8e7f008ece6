"""An ASHA sweep of a LightningModule on Fashion-MNIST, with two workers for each trial."""

import argparse

import fashion_mnist
import lightning as L
import torch
from ray import tune
from torch import nn
from torch.utils.data import DataLoader, random_split
from torchmetrics import Accuracy

import tune_sgd
import tune_sgd.lightning


class Classifier(L.LightningModule):
    def __init__(self, lr, dropout):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(
            *(nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Dropout(dropout), nn.Linear(800, 10)),
        )
        self.accuracy = Accuracy("multiclass", num_classes=10)

    def training_step(self, batch):
        images, labels = batch
        loss = nn.functional.cross_entropy(self.net(images), labels)
        self.log("train_loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch):
        images, labels = batch
        self.accuracy.update(self.net(images), labels)
        self.log("val_accuracy", self.accuracy)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.hparams.lr, steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def make_module(config):
    return Classifier(config["lr"], config["dropout"])


def make_loaders(config):
    data = fashion_mnist.load(config["folder"], "train")
    sizes = [config["samples"], 2000, len(data) - config["samples"] - 2000]
    train, validation, _ = random_split(data, sizes)
    return DataLoader(train, 128, shuffle=True), DataLoader(validation, 500)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a folder with Fashion-MNIST")
    parser.add_argument("--samples", type=int, default=20000, help="at most 58000")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--trials", type=int, default=6)
    parser.add_argument("--path", default="results/lightning_fashion")
    args = parser.parse_args(argv)
    folder = str(fashion_mnist.locate(args.data))

    trainable = tune_sgd.lightning.as_trainable(
        make_module,
        make_loaders,
        trainer_config={"max_epochs": args.epochs},
        config={"folder": folder, "samples": args.samples},
        num_workers=2,
    )
    space = {"lr": tune.loguniform(1e-3, 3e-2), "dropout": tune.uniform(0, 0.4)}
    budget = {"num_samples": args.trials, "max_iterations": args.epochs, "scheduler": "asha"}
    experiment = tune_sgd.sweep(
        trainable, space, path=args.path, metric="val_accuracy", seed=0, **budget
    )

    images, labels = fashion_mnist.load(folder, "t10k").tensors
    with torch.no_grad():
        scores = torch.cat([*map(experiment.best_model(make_module).net, images.split(500))])
    accuracy = (scores.argmax(1) == labels).float().mean().item()
    print(f"Test accuracy: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()

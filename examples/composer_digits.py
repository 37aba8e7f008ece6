"""A MosaicML Composer Trainer with label smoothing, on two replicas. It needs the mosaic extra."""

import argparse

import torch
from composer import Trainer
from composer.algorithms import LabelSmoothing
from composer.models import ComposerClassifier
from composer.optim import CosineAnnealingScheduler, DecoupledAdamW
from composer.utils import dist
from ray import tune
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from tune_sgd.mosaic import MosaicTrainer


def make_trainer(config):
    images, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(images / 16).float(), torch.tensor(labels))
    train, validation = random_split(digits, [1437, 360], torch.Generator().manual_seed(0))
    # As always in Composer, each rank has its own sampler and its part of the batch.
    batch_size = config["batch_size"] // dist.get_world_size()
    model = ComposerClassifier(nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)), 10)
    return Trainer(
        model=model,
        train_dataloader=DataLoader(
            train, batch_size, sampler=dist.get_sampler(train, shuffle=True)
        ),
        eval_dataloader=DataLoader(validation, 180, sampler=dist.get_sampler(validation)),
        optimizers=DecoupledAdamW(model.parameters(), config["lr"]),
        schedulers=CosineAnnealingScheduler(),
        algorithms=[LabelSmoothing(0.1)],
        max_duration="8ep",
    )


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--storage", help="where Tune keeps the results")
    args = parser.parse_args(argv)
    result = MosaicTrainer(
        make_trainer,
        trainer_init_config={"lr": 0.01, "batch_size": 64},
        num_workers=2,
        run_config=tune.RunConfig(storage_path=args.storage, verbose=0),
    ).fit()
    print(
        result.metrics_dataframe[["epoch", "loss/train/total", "metrics/eval/MulticlassAccuracy"]]
    )
    return result


if __name__ == "__main__":
    main()

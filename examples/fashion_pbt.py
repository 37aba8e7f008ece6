"""Population-based training on Fashion-MNIST: the rate, the momentum and the batch size mutate."""

import argparse

import fashion_mnist
import torch
from ray import tune
from torch import nn
from torch.utils.data import random_split

from tune_sgd import PopulationBasedTraining, PyTorchTrainer, init, load_model


def make_model(config):
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))


def make_optimizer(model, config):
    return torch.optim.SGD(model.parameters(), config["lr"], config["momentum"])


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a folder with the data set's four .gz files")
    parser.add_argument("--population", type=int, default=6)
    parser.add_argument("--iterations", type=int, default=15)
    parser.add_argument("--num-workers", type=int, default=2)
    parser.add_argument("--storage", help="where Tune keeps the results")
    args = parser.parse_args(argv)

    folder = fashion_mnist.locate(args.data)
    # Captured by the creator, so the replicas need no copy of the folder.
    data = fashion_mnist.load(folder, "train")
    trainable = PyTorchTrainer.as_trainable(
        model_creator=make_model,
        data_creator=lambda config: tuple(random_split(data, [55_000, 5_000])),
        data_keys=(),  # No hyperparameter changes the data, so warm replicas keep it.
        optimizer_creator=make_optimizer,
        loss_creator=nn.CrossEntropyLoss,
        steps_per_iteration=300,
        num_workers=args.num_workers,
        coordinator_cpus=0,
    )
    space = {
        "lr": tune.loguniform(1e-3, 0.2),
        "momentum": tune.uniform(0.5, 0.95),
        "batch_size": tune.choice([32, 64, 128, 256]),
    }
    init()
    results = tune.Tuner(
        trainable,
        param_space=space,
        tune_config=tune.TuneConfig(
            scheduler=PopulationBasedTraining(perturbation_interval=2, hyperparam_mutations=space),
            metric="val_accuracy",
            mode="max",
            num_samples=args.population,
            reuse_actors=True,
        ),
        run_config=tune.RunConfig(
            stop={"training_iteration": args.iterations}, storage_path=args.storage, verbose=0
        ),
    ).fit()

    best = results.get_best_result()
    images, labels = fashion_mnist.load(folder, "t10k").tensors
    accuracy = (load_model(best.checkpoint, make_model)(images).argmax(1) == labels).float().mean()
    print(f"Best config at the end: {best.config}\nTest accuracy: {accuracy:.1%}")
    print(f"Results: {results.experiment_path}")
    return accuracy.item()


if __name__ == "__main__":
    main()

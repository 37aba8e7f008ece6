"""A search by budget that kills its own driver. It also wrote the stored sample of ledger 2."""

import sys

from ray import tune

import tune_sgd
from tests.sweeps.killed import Kill


def train(config, trial):
    total = 0.0
    for epoch in trial.epochs(6):
        total += config["x"]
        trial.report(loss=abs(config["x"] - 0.3) + 1 / (1 + epoch), total=total)


def run(path, budget, **options):
    trainable = tune_sgd.as_trainable(train, num_workers=0)
    fixed = {"metric": "loss", "max_iterations": 6, "seed": 0, "initial": [{"x": 0.9}]}
    space = {"x": tune.uniform(0, 1)}
    return tune_sgd.sweep(trainable, space, path=path, budget=budget, **fixed, **options)


if __name__ == "__main__":
    from tests.sweeps.by_budget import run  # So that its function has the same checksum.

    tune_sgd.init(num_cpus=2)
    run(sys.argv[1], int(sys.argv[2]), callbacks=[Kill(int(sys.argv[3]))])

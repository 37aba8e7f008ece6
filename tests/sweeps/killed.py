"""A seeded sweep that kills its own driver just after it has been given a certain result."""

import os
import signal
import sys

from ray import tune

import tune_sgd
from tests.trial import sweeps

SPACE = {"lr": tune.loguniform(1e-3, 0.3), "batch_size": tune.choice([8, 16, 32])}


class Kill(tune.Callback):
    def __init__(self, results):
        self.left = results

    def on_trial_result(self, **_):
        self.left -= 1
        if not self.left:
            os.kill(os.getpid(), signal.SIGKILL)


def run(path, **options):
    trainable = sweeps.trainable(seed=None, num_workers=0, config={"dropout": 0.1})
    fixed = {"metric": "val_loss", "scheduler": "asha", "seed": 3, "max_concurrent_trials": 1}
    return tune_sgd.sweep(trainable, SPACE, path=path, **fixed, **options)


if __name__ == "__main__":
    tune_sgd.init(num_cpus=1)
    run(sys.argv[1], num_samples=5, max_iterations=4, callbacks=[Kill(int(sys.argv[2]))])

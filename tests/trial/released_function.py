"""The two sweeps in tests/data/function_sweeps_history_2.tar.gz, begun by release 0.1.0.

`sweep` ran "sweep" with Optuna, and `tune.run` ran "tune". Each driver was killed inside its second
trial. Running this module with a folder and one of those names starts such a sweep, but the sample
must never be written again.
"""

import os
import signal
import sys

import torch
from ray import tune
from torch.utils.data import DataLoader

import tune_sgd
from tests import toys

EPOCHS = 3


def train(config, trial):
    model = toys.initial()
    optimizer = toys.sgd(model, config)
    model, optimizer, loader = trial.prepare(model, optimizer, DataLoader(toys.points(24), 6))
    for _ in trial.epochs(EPOCHS):
        for inputs, target in loader:
            optimizer.zero_grad()
            loss = torch.nn.functional.mse_loss(model(inputs), target)
            loss.backward()
            optimizer.step()
        trial.report(loss=loss)


def by_sweep(folder, **options):
    space = {"lr": tune.loguniform(1e-3, 0.1), "holds": tune_sgd.TrainingOperator}
    return tune_sgd.sweep(
        tune_sgd.as_trainable(train, num_workers=0),
        space,
        path=os.path.join(folder, "sweep"),
        metric="loss",
        num_samples=3,
        search="optuna",
        seed=0,
        max_concurrent_trials=1,
        **options,
    )


def by_tune(folder, **options):
    return tune.run(
        tune_sgd.as_trainable(train, num_workers=0),
        config={"lr": tune.grid_search([0.01, 0.05])},
        storage_path=str(folder),
        name="tune",
        checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=1),
        max_concurrent_trials=1,
        verbose=0,
        **options,
    )


class Kill(tune.Callback):
    left = EPOCHS + 3

    def on_trial_result(self, **_):
        self.left -= 1
        if not self.left:
            os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    os.environ["TUNE_GLOBAL_CHECKPOINT_S"] = "0"
    tune_sgd.init(num_cpus=1)
    {"sweep": by_sweep, "tune": by_tune}[sys.argv[2]](sys.argv[1], callbacks=[Kill()])

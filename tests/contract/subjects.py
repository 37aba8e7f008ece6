"""The same small training, written for each runner. A new runner adds a function to `SUBJECTS`.

Each takes settings and a config, and gives a `RunSpec`. It trains `model(config)` with `toys.sgd`
under `schedule` and cross-entropy, on global batches of 12 from `DATA`, and has a result for each
`config["interval"]` steps. `config["random"]` turns on shuffling and a loader subprocess.
"""

import os
import signal
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests import toys
from tests.trials import spec_of
from tune_sgd.runners.function.settings import FunctionSettings
from tune_sgd.runners.operator.settings import OperatorSettings

DATA = toys.points(48, classes=3)


class Mortal(nn.Identity):
    """Kills rank 1 in its sixth forward pass, once, and leaves proof of that."""

    def __init__(self, proof):
        super().__init__()
        self.proof, self.calls = proof, 0

    def forward(self, inputs):
        self.calls += 1
        if self.proof and (self.calls, os.getenv("RANK")) == (6, "1") and not self.proof.exists():
            self.proof.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return inputs


def model(config):
    proof = Path(config["proof"]) if "proof" in config else None
    layers = [nn.Linear(4, 8), nn.Linear(8, 8).requires_grad_(False), Mortal(proof)]
    if config.get("random"):
        layers += [nn.BatchNorm1d(8), nn.Dropout(0.2)]
    return nn.Sequential(*layers, nn.Tanh(), nn.Linear(8, 3))


def schedule(optimizer, config):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def loader(config):
    random = config.get("random", False)
    return DataLoader(DATA, 12, shuffle=random, num_workers=int(random), persistent_workers=random)


def operator(config, **settings):
    return spec_of(
        OperatorSettings,
        model_creator=model,
        data_creator=loader,
        optimizer_creator=toys.sgd,
        loss_creator=nn.CrossEntropyLoss,
        scheduler_creator=schedule,
        scheduler_step_freq="batch",
        steps_per_iteration=config["interval"],
        config=config,
        **settings,
    )


def train(config, trial):
    net = model(config)
    optimizer = toys.sgd(net, config)
    scheduler = schedule(optimizer, config)
    *_, batches = trial.prepare(net, optimizer, scheduler, loader(config))
    for _ in trial.epochs():
        for inputs, target in batches:
            optimizer.zero_grad()
            (loss := nn.functional.cross_entropy(net(inputs), target)).backward()
            optimizer.step()
            scheduler.step()
            if (trial.global_step + 1) % config["interval"] == 0:
                trial.report(train_loss=loss)


def function(config, **settings):
    return spec_of(FunctionSettings, train=train, config=config, **settings)


def composer_trainer(config):
    import composer

    net = composer.models.ComposerClassifier(model(config), num_classes=3)
    optimizer, random = toys.sgd(net, config), config.get("random", False)
    sampler = composer.utils.dist.get_sampler(DATA, shuffle=random)
    size = 12 // composer.utils.dist.get_world_size()
    return composer.Trainer(
        model=net,
        train_dataloader=DataLoader(DATA, size, sampler=sampler, num_workers=int(random)),
        max_duration="100ep",
        optimizers=optimizer,
        schedulers=schedule(optimizer, config),
        step_schedulers_every_batch=True,
    )


def composer(config, **settings):
    pytest.importorskip("composer")
    from tune_sgd.mosaic.settings import ComposerSettings

    settings |= {"report_interval": f"{config['interval']}ba", "config": config}
    return spec_of(ComposerSettings, trainer_init_per_worker=composer_trainer, **settings)


SUBJECTS = [operator, function, composer]

"""The same small training, written for each runner. A new runner adds a function to `SUBJECTS`.

Each takes settings and a config, and gives a `RunSpec`. It trains `model(config)` with `toys.sgd`
under `schedule` and cross-entropy, on global batches of 12 from `DATA`, and has a result for each
`config["interval"]` steps. `config["random"]` turns on shuffling and a loader subprocess.
"""

import os
import signal
import tempfile
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests import toys
from tests.trials import spec_of
from tune_sgd.runners.function.settings import FunctionSettings
from tune_sgd.runners.operator.settings import OperatorSettings

HAS_FSDP = torch.__version__ >= "2.13"
needs_fsdp = pytest.mark.skipif(not HAS_FSDP, reason="FSDP needs torch 2.13")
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


def sharded_operator(config, **settings):
    return operator(config, strategy="fsdp", **settings)


def sharded_function(config, **settings):
    return function(config, strategy="fsdp", **settings)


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


def lightning_module(config):
    from lightning import LightningModule

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.net = model(config)

        def training_step(self, batch):
            return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

        def validation_step(self, batch):
            self.log("val_loss", self.training_step(batch))

        def configure_optimizers(self):
            optimizer = toys.sgd(self, config)
            return [optimizer], [{"scheduler": schedule(optimizer, config), "interval": "step"}]

    return Module()


def lightning(config, **settings):
    from tune_sgd.lightning.settings import LightningSettings

    interval = {"val_check_interval": config["interval"], "check_val_every_n_epoch": None}
    return spec_of(
        LightningSettings,
        module_creator=lightning_module,
        data_creator=lambda config: (loader(config), DataLoader(DATA, 48)),
        trainer_config={"max_epochs": 100, **interval},
        config=config,
        **settings,
    )


class WithLoss(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.net = model(config)

    def forward(self, inputs, labels):
        return {"loss": nn.functional.cross_entropy(self.net(inputs), labels)}


def transformers_trainer(config):
    from transformers import Trainer, TrainingArguments

    net, random = WithLoss(config), config.get("random", False)
    args = TrainingArguments(
        tempfile.gettempdir(),
        num_train_epochs=100,
        per_device_train_batch_size=12,
        per_device_eval_batch_size=48,
        accelerator_config={"split_batches": True},
        train_sampling_strategy="random" if random else "sequential",
        dataloader_num_workers=int(random),
        dataloader_persistent_workers=random,
        max_grad_norm=0,
        eval_strategy="steps",
        eval_steps=config["interval"],
    )
    data = [{"inputs": inputs, "labels": label} for inputs, label in DATA]
    optimizer = toys.sgd(net, config)
    optimizers = optimizer, schedule(optimizer, config)
    return Trainer(net, args, train_dataset=data, eval_dataset=data, optimizers=optimizers)


def transformers(config, **settings):
    from tune_sgd.huggingface.settings import TransformersSettings

    settings |= {"trainer_creator": transformers_trainer, "config": config}
    return spec_of(TransformersSettings, **settings)


SUBJECTS = [operator, function, composer]
SUBJECTS += [pytest.param(each, marks=needs_fsdp) for each in (sharded_operator, sharded_function)]
SUBJECTS += [pytest.param(each, marks=pytest.mark.frameworks) for each in (lightning, transformers)]

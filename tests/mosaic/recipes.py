"""Composer Trainers for the tests."""

import os

import composer
import torch
from composer.callbacks import LRMonitor, OptimizerMonitor, SpeedMonitor
from composer.loggers import InMemoryLogger
from composer.models import ComposerClassifier
from composer.optim import CosineAnnealingScheduler
from composer.utils import dist
from torch.utils.data import DataLoader

from tests import toys


class Dummy(composer.Callback):
    def init(self, state, logger):
        logger.log_metrics({"dummy/at_init": 1})

    def epoch_end(self, state, logger):
        epoch = int(state.timestamp.epoch)
        logger.log_metrics(
            {"dummy/tensor": torch.tensor(epoch / 2), "dummy/text": f"epoch {epoch}"}
        )
        logger.log_metrics({f"dummy/pid_{dist.get_global_rank()}": os.getpid()})


def loader(count, seed, shuffle):
    data = toys.points(count, seed, classes=3)
    return DataLoader(data, batch_size=4, sampler=dist.get_sampler(data, shuffle=shuffle))


def make_trainer(config):
    """On two ranks, an epoch is 5 batches."""
    model = ComposerClassifier(toys.classifier({"dropout": 0.2}), num_classes=3)
    optimizer = toys.sgd(model, config)
    schedulers = CosineAnnealingScheduler(alpha_f=config.get("alpha_f", 0.0))
    if config.get("torch_scheduler"):
        schedulers = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4, eta_min=0.001)
    return composer.Trainer(
        model=model,
        train_dataloader=loader(40, 0, shuffle=True),
        eval_dataloader=loader(24, 1, shuffle=False),
        eval_interval=config.get("eval_interval", "1ep"),
        max_duration=config.get("duration", "4ep"),
        optimizers=optimizer,
        schedulers=schedulers,
        callbacks=[
            Dummy(),
            LRMonitor(),
            SpeedMonitor(window_size=2),
            OptimizerMonitor(batch_log_interval=1),
            *config.get("callbacks", list)(),
        ],
        loggers=[InMemoryLogger()],
        seed=config.get("trainer_seed", 11),
    )


def unbroken(config):
    """The oracle: one plain fit(), run on every rank. Returns the weights and each accuracy."""
    torch.manual_seed(7)
    trainer = make_trainer(config)
    trainer.fit()
    trainer.close()
    (memory,) = (each for each in trainer.logger.destinations if isinstance(each, InMemoryLogger))
    scores = [float(value) for _, value in memory.data["metrics/eval/MulticlassAccuracy"]]
    return toys.flat(trainer.state.model), scores

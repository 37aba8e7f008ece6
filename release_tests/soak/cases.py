"""Seeded sweeps of every kind of trial, whose results, but for PBT's, do not depend on timing.

The models have dropout, BatchNorm and a frozen layer, and most loaders have a subprocess.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from ray import tune
from torch import nn

import tune_sgd
from tests import toys
from tests.contract import subjects

ITERATIONS = 12
STEPS = 10


@dataclass
class Case:
    #: `f(**settings)`, which gives the trainable.
    trainable: Callable
    metric: str
    scheduler: str | None
    settings: dict = field(default_factory=dict)
    #: How far the weights may be from the unbroken ones. Another worker count rounds otherwise.
    tolerance: float = 0.0

    def sweep(self, path):
        settings = {"num_workers": 2, "max_retries": 1, "timeout_s": 60} | self.settings
        rates = [0.02, 0.005] if self.scheduler == "pbt" else [0.01, 0.02, 1e-4]
        return tune_sgd.sweep(
            self.trainable(**settings),
            {"lr": tune.grid_search(rates), "interval": STEPS, "random": True},
            path=path,
            metric=self.metric,
            max_iterations=ITERATIONS,
            scheduler=synchronous_pbt() if self.scheduler == "pbt" else self.scheduler,
            # ASHA judges a trial by those that came before it.
            max_concurrent_trials=1 if self.scheduler == "asha" else None,
            max_failures=-1,
            keep=None,
            seed=0,
            progress=False,
        )


def synchronous_pbt():
    """Of two trials, the worse clones the better and takes a fixed multiple of its rate."""
    return tune_sgd.PopulationBasedTraining(
        perturbation_interval=3,
        quantile_fraction=0.5,
        custom_explore_fn=lambda config: config | {"lr": 1.2 * config["lr"]},
        synch=True,
    )


def operator(model=subjects.model, **settings):
    return tune_sgd.PyTorchTrainer.as_trainable(
        model,
        lambda config: (subjects.loader(config), subjects.DATA),
        toys.sgd,
        nn.CrossEntropyLoss,
        scheduler_creator=subjects.schedule,
        scheduler_step_freq="batch",
        steps_per_iteration=STEPS,
        **settings,
    )


class SlowDevice(nn.Identity):
    """Sleeps by its samples, so that growing pays."""

    def forward(self, inputs):
        time.sleep(0.01 * len(inputs) * self.training)
        return inputs


def slow_operator(**settings):
    return operator(lambda config: nn.Sequential(SlowDevice(), subjects.model(config)), **settings)


def function(**settings):
    return tune_sgd.as_trainable(subjects.train, **settings)


def lightning(**settings):
    from tune_sgd.lightning import as_trainable

    return as_trainable(
        subjects.lightning_module,
        lambda config: (subjects.loader(config), subjects.DataLoader(subjects.DATA, 48)),
        trainer_config={
            "max_epochs": 100,
            "val_check_interval": STEPS,
            "check_val_every_n_epoch": None,
        },
        **settings,
    )


def transformers(**settings):
    from tune_sgd.huggingface import as_trainable

    return as_trainable(subjects.transformers_trainer, **settings)


GROWING = {"num_workers": 1, "max_workers": 3, "virtual_workers": 3}
CASES = {
    "operator-pbt": Case(operator, "val_loss", "pbt"),
    "operator-fsdp-asha": Case(operator, "val_loss", "asha", {"strategy": "fsdp"}),
    "operator-growing": Case(slow_operator, "val_loss", "asha", GROWING, tolerance=1e-4),
    "function-asha": Case(function, "train_loss", "asha", {"backend": "gloo"}),
    "function-fsdp-pbt": Case(function, "train_loss", "pbt", {"strategy": "fsdp"}),
    "lightning-pbt": Case(lightning, "val_loss", "pbt"),
    "lightning": Case(lightning, "val_loss", None),
    "transformers-asha": Case(transformers, "eval_loss", "asha"),
}

"""Seeded sweeps of every kind of trial, whose results, but for those of `TIMED`, never vary.

The models have dropout, BatchNorm and a frozen layer, and most loaders have a subprocess.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from ray import tune
from torch import nn

import tune_sgd
from tests import toys
from tests.contract import subjects

ITERATIONS = 12
STEPS = 10
BUDGET = 40
ADDED = {"lr": 0.007}


@dataclass
class Case:
    #: `f(**settings)`, which gives the trainable.
    trainable: Callable
    metric: str
    scheduler: str | None
    settings: dict = field(default_factory=dict)
    #: How far the weights may be from the unbroken ones. Another worker count rounds otherwise.
    tolerance: float = 0.0
    budget: int | None = None
    #: Whether, at its first save, it is told to stop its queued trial and to add `ADDED`.
    is_steered: bool = False

    def sweep(self, path):
        settings = {"num_workers": 2, "max_retries": 1, "timeout_s": 60} | self.settings
        rates = [0.02, 0.005] if self.scheduler == "pbt" else [0.01, 0.02, 1e-4]
        lr = tune.loguniform(1e-4, 0.03) if self.budget else tune.grid_search(rates)
        return tune_sgd.sweep(
            self.trainable(**settings),
            {"lr": lr, "interval": STEPS, "random": True},
            budget=self.budget,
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


def script(**settings):
    program = Path(__file__).with_name("train.py")
    return tune_sgd.script.as_trainable(
        program.name,
        working_folder=program.parent,
        metrics={"loss": r"loss (\S+)"},
        check=False,
        **settings,
    )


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
    "script-asha": Case(script, "loss", "asha"),
    "operator-budget": Case(operator, "val_loss", None, budget=BUDGET),
    "function-steered": Case(function, "train_loss", None, is_steered=True),
}
#: A fault may change which trials these train, and for how long.
TIMED = [
    n for n, case in CASES.items() if case.scheduler == "pbt" or case.budget or case.is_steered
]

"""`PyTorchTrainable`."""

from __future__ import annotations

from tune_sgd.replica import PYTORCH_WORKER
from tune_sgd.settings.checks import CHECKS
from tune_sgd.trial.trainable import PoolTrainable


class PyTorchTrainable(PoolTrainable):
    """A Tune trainable in which each trial is a distributed PyTorch training.

    Keys of the trial's config that name a setting set it. All others are hyperparameters, which
    the creators receive. `PyTorchTrainer.as_trainable` binds the settings that do not vary.
    """

    _worker_class = PYTORCH_WORKER
    _checks = CHECKS
    _required = ("model_creator", "data_creator")

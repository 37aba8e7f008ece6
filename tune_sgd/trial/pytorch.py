"""`PyTorchTrainable`."""

from tune_sgd.runners.operator.settings import OperatorSettings
from tune_sgd.trial.trainable import PoolTrainable


class PyTorchTrainable(PoolTrainable):
    """A Tune trainable in which each trial is a distributed PyTorch training.

    Keys of the trial's config that name a setting set it. All others are hyperparameters, which
    the creators receive. `PyTorchTrainer.as_trainable` binds the settings that do not vary.
    """

    _settings_class = OperatorSettings

"""Ray Tune trials that are distributed PyTorch trainings."""

import importlib
from typing import TYPE_CHECKING, Any

from tune_sgd.errors import CheckpointError, ReplicaError, SettingsError, TuneSGDError
from tune_sgd.utils.moved_names import register_former_modules

if TYPE_CHECKING:
    from tune_sgd import script
    from tune_sgd.analysis.experiment import Experiment, load_experiment
    from tune_sgd.checkpoint import load_model
    from tune_sgd.distributed_sgd import DistributedSGD
    from tune_sgd.pool.start_ray import init
    from tune_sgd.runners.function.context import TrialContext
    from tune_sgd.runners.operator.operator import TrainingOperator
    from tune_sgd.script.reporting import report
    from tune_sgd.search.adaptive import AdaptiveSearch
    from tune_sgd.sweeps.checking import check
    from tune_sgd.sweeps.front import sweep
    from tune_sgd.sweeps.spaces import load_space
    from tune_sgd.trainer import PyTorchTrainer
    from tune_sgd.trial.adaptive import AdaptiveScheduler
    from tune_sgd.trial.function import as_trainable
    from tune_sgd.trial.loggers import loggers
    from tune_sgd.trial.pbt import PopulationBasedTraining
    from tune_sgd.trial.pytorch import PyTorchTrainable

__version__ = "0.1.0"

__all__ = ["CheckpointError", "ReplicaError", "SettingsError", "TuneSGDError"]
__all__ += ["DistributedSGD", "PyTorchTrainable", "PyTorchTrainer", "TrainingOperator"]
__all__ += ["PopulationBasedTraining", "load_experiment", "load_model", "loggers"]
__all__ += ["Experiment", "TrialContext", "as_trainable", "check", "init", "sweep"]
__all__ += ["AdaptiveScheduler", "AdaptiveSearch", "load_space", "report", "script"]

# Imported on first use: torch and ray.tune take seconds, and most processes need only one of them.
_HOMES = {
    "AdaptiveScheduler": "trial.adaptive",
    "AdaptiveSearch": "search.adaptive",
    "DistributedSGD": "distributed_sgd",
    "Experiment": "analysis.experiment",
    "PopulationBasedTraining": "trial.pbt",
    "PyTorchTrainable": "trial.pytorch",
    "PyTorchTrainer": "trainer",
    "TrainingOperator": "runners.operator.operator",
    "TrialContext": "runners.function.context",
    "as_trainable": "trial.function",
    "check": "sweeps.checking",
    "init": "pool.start_ray",
    "load_experiment": "analysis.experiment",
    "load_model": "checkpoint",
    "load_space": "sweeps.spaces",
    "report": "script.reporting",
    "loggers": "trial.loggers",
    "sweep": "sweeps.front",
}

register_former_modules()


def __getattr__(name: str) -> Any:
    if name == "script":
        return importlib.import_module("tune_sgd.script")
    if name not in _HOMES:
        raise AttributeError(f"module 'tune_sgd' has no attribute {name!r}")
    return getattr(importlib.import_module(f"tune_sgd.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__"])

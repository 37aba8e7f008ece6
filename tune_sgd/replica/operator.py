"""A pickled subclass of `TrainingOperator` from the first release names its base class here."""

from tune_sgd.training.operator import TrainingOperator

__all__ = ["TrainingOperator"]

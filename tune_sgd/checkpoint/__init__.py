"""The checkpoint file: its fields, encoding and weights. docs/checkpoints.rst has the format."""

from tune_sgd.checkpoint.models import load_model

__all__ = ["load_model"]

"""The flat names that users write, checked and sorted into a few frozen dataclasses."""

from tune_sgd.settings.checks import check_count, check_setting
from tune_sgd.settings.groups import (
    DataSettings,
    Plan,
    PoolSettings,
    Settings,
    StepSettings,
    TrialSettings,
)
from tune_sgd.settings.layers import Layer, resolve

__all__ = [
    "DataSettings",
    "Layer",
    "Plan",
    "PoolSettings",
    "Settings",
    "StepSettings",
    "TrialSettings",
    "check_count",
    "check_setting",
    "resolve",
]

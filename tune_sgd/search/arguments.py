"""Checking a space, and the configs that the user wants run first."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ray.tune.search.sample import Domain

from tune_sgd.errors import SettingsError, did_you_mean
from tune_sgd.search.space import Config
from tune_sgd.settings import checks
from tune_sgd.settings.sources import NAMESPACE

_YAML_KEYS = {"min", "max", "values", "distribution", "probabilities", "q", "mu", "sigma", "log"}


def check_space(space: Mapping[str, Any], prefix: str = "") -> None:
    """Refuses a range as a YAML file writes it, which Tune would take for a constant."""
    for key, value in space.items():
        if not isinstance(value, Mapping):
            continue
        is_range = all(isinstance(value.get(end), int | float | str) for end in ("min", "max"))
        is_choice = isinstance(value.get("values"), Sequence)
        if value.keys() <= _YAML_KEYS and (is_range or is_choice or "distribution" in value):
            raise SettingsError(
                f"The space's {prefix}{key} is {dict(value)}, which would be the same dict in "
                "every trial. To search it, write tune.uniform(low, high), tune.loguniform(low, "
                "high) or tune.choice(values). If the dict is meant, put it in a tune.choice."
            )
        check_space(value, f"{prefix}{key}/")


def checked_initial(initial: Any, space: Mapping[str, Any] | None) -> list[Config]:
    """`space` is None if a searcher may have keys of its own."""
    if not isinstance(initial, Sequence | None) or isinstance(initial, str):
        raise checks.refuse("initial", initial, "Give a list of configs, such as [{'lr': 0.01}].")
    configs = [checks.check_dict("initial's config", each) for each in initial or ()]
    for config in configs:
        _check_group(config, space, "")
    return configs


def _check_group(config: Mapping[str, Any], space: Any, prefix: str) -> None:
    is_group = isinstance(space, Mapping) and "grid_search" not in space
    for key, value in config.items():
        if isinstance(value, Domain) or (isinstance(value, Mapping) and "grid_search" in value):
            raise SettingsError(f"initial has a range for {prefix}{key}. Give it one value.")
        if is_group and key not in space and NAMESPACE not in (key, prefix[:-1]):
            fix = did_you_mean(key, space).lstrip() or "Add it there, as a constant."
            if re.split("[/.]", str(key))[0] in space:
                fix = "Write a group as a dict of its own, as the space does."
            raise SettingsError(
                f"initial has the key '{prefix}{key}', which the space lacks. {fix}"
            )
        if isinstance(value, Mapping):
            _check_group(value, space.get(key) if is_group else None, f"{prefix}{key}/")

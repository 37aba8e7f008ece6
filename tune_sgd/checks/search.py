"""`Search`: what the check knows of the sweep around a trial."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tune_sgd.settings.sources import NAMESPACE, flat_names
from tune_sgd.utils.configs import Path, overlaid

_REPEAT = re.compile(r"(repeat|repetition|replicate|rep|run|trial|seed)s?", re.IGNORECASE)


@dataclass(frozen=True)
class Search:
    """Its values are numbers and text, so that every process can load it."""

    #: For each searched key, some of its values. An object is there by its name, in a tuple.
    values: Mapping[Path, list[Any]] = field(default_factory=dict)
    #: The words in code outside the trial that may read the config, such as `tune.sample_from`.
    mentions: frozenset[str] = frozenset()
    has_several_trials: bool = True
    #: Whether its scheduler pauses trials, or they begin from another trial's checkpoint.
    pauses: bool = False
    #: Whether its scheduler pauses only the trials that can be paused exactly.
    pauses_if_exact: bool = False
    #: Whether the experiment has results already, so that it has passed the check.
    is_resumed: bool = False

    def keys_to_read(self, group: type[Any]) -> list[Path]:
        """Without settings, which take effect by themselves, and without counts of repeats."""
        paths = []
        for path, values in self.values.items():
            is_count = all(type(each) is int for each in values) and (
                set(values) == set(range(len(set(values)))) or _REPEAT.fullmatch(str(path[-1]))
            )
            if (own := _hyperparameter(path, group)) and not is_count:
                paths.append(own)
        return paths

    def other_config(self, config: Mapping[str, Any], group: type[Any]) -> dict[str, Any]:
        """Values that another trial may have in place of those in `config`."""
        other: dict[str, Any] = {}
        for path, values in self.values.items():
            own = path if path == ("batch_size",) else _hyperparameter(path, group)
            value = _at(config, path)
            # A searcher has drawn only this trial's values so far.
            choices = [*values, value / 2] if isinstance(value, float) else values
            changed = [c for c in choices if not isinstance(c, tuple) and c != plain_value(value)]
            if own and changed:
                other = overlaid(other, _nested(own, changed[0]))
        return other

    def names(self) -> list[str]:
        """Of the searched objects, which `other_config` cannot give."""
        objects = (each for values in self.values.values() for each in values)
        return [each[0] for each in objects if isinstance(each, tuple)]


def plain_value(value: Any) -> Any:
    value = value.item() if type(value).__module__ == "numpy" and not value.shape else value
    if value is None or type(value) in (bool, int, float, str):
        return value
    return (str(getattr(value, "__name__", value))[:100],)


def _hyperparameter(path: Path, group: type[Any]) -> Path:
    """The path in the config that the user's code gets. It is empty for a setting."""
    if path[0] == "config" and "config" in flat_names(group):
        return () if path[1:] == ("batch_size",) else path[1:]
    return () if path[0] in (NAMESPACE, *flat_names(group)) else path


def _at(config: Any, path: Path) -> Any:
    for key in path:
        config = config.get(key) if isinstance(config, Mapping) else None
    return config


def _nested(path: Path, value: Any) -> Any:
    return {path[0]: _nested(path[1:], value)} if path else value

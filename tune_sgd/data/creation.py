"""Calling `data_creator`, and keeping what it made for the next trial where that is safe."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import cloudpickle

from tune_sgd.data.cache import Cached, WarmCache
from tune_sgd.data.datasets import copy_except, datasets_in, is_data, is_torch_data
from tune_sgd.distributed.communicator import Communicator
from tune_sgd.errors import SettingsError
from tune_sgd.settings.groups import DataSettings
from tune_sgd.settings.spec import RunSpec
from tune_sgd.utils.configs import Path, copy_groups, leaves
from tune_sgd.utils.guarded_config import GuardedConfig
from tune_sgd.utils.seeding import seed_all


@dataclass(frozen=True)
class Data:
    """What `data_creator` has made."""

    train: Any
    validation: Any
    #: What `data_creator` wrote into the config, such as a vocabulary's size, by its path of keys.
    additions: Mapping[Path, Any]

    def add_to(self, config: dict[str, Any], copied: bool) -> dict[str, Any]:
        """`config` with the additions. If they are `copied`, they share only the datasets."""
        shared = {id(part): part for part in datasets_in([self.train, self.validation])}
        for (*groups, key), value in self.additions.items():
            group = config
            for name in groups:
                if not isinstance(group.get(name), Mapping):
                    group[name] = {}
                group = group[name]
            group[key] = copy_except(value, shared) if copied else copy_groups(value)
        return config


def cached_data(
    cache: WarmCache, spec: RunSpec[DataSettings], code: Mapping[str, Any], comm: Communicator
) -> Data:
    """The data for a run: what the last run had, if `data_keys` allows that."""
    settings = spec.settings
    config = spec.load_config()
    key: object = object()
    if settings.data_keys is not None:
        names = tuple(settings.data_keys)
        declared = cloudpickle.dumps({name: config[name] for name in names if name in config})
        # A creator may look at its rank, which only matters if it shards the data itself.
        place = None if settings.shard_data else (comm.rank, comm.size)
        # With a new hyperparameter the creator runs again, so that reading it is refused.
        withheld = frozenset(config.keys() - set(names))
        key = spec.code["data_creator"].digest, settings.data_seed, place, names, declared, withheld
        config = GuardedConfig(config, withheld, functools.partial(_undeclared, names))

    def make() -> Cached:
        data = _create(code["data_creator"], config, settings.data_seed)
        return Cached(data, [data.train, data.validation])

    cache.drop_unused()
    return cache.get("data_creator", key, make).value  # type: ignore[no-any-return]


def _create(creator: Callable[..., Any], config: dict[str, Any], seed: int) -> Data:
    before = {path: (value, copy_groups(value)) for path, value in leaves(config)}
    seed_all(seed)
    made = creator(config)
    additions = {
        path: v for path, v in leaves(config) if path not in before or _differs(v, *before[path])
    }
    is_list_of_data = isinstance(made, list) and made and is_torch_data(made[0])
    is_pair = isinstance(made, tuple) or is_list_of_data
    parts = list(made) if is_pair else [made]
    if len(parts) == 2 and parts[1] is None:
        parts.pop()
    if not 1 <= len(parts) <= 2 or not all(map(is_data, parts)):
        found = ", ".join(type(part).__name__ for part in parts)
        hint = "Wrap tensors in a TensorDataset."
        if any(isinstance(part, Iterator) for part in parts):
            hint = "Wrap a generator in an IterableDataset, which can be read in every epoch."
        raise SettingsError(
            f"data_creator returned ({found}). Expected train or (train, validation), each a "
            f"Dataset, IterableDataset, DataLoader or ray.data.Dataset. {hint}"
        )
    return Data(parts[0], parts[1] if len(parts) == 2 else None, additions)


def _differs(value: Any, original: Any, content: Any) -> bool:
    """Whether a config's value was replaced, or is a list that has grown."""
    if isinstance(value, Mapping) and isinstance(original, Mapping):
        return False
    if type(value) is list and value is original:
        return len(value) > len(content)
    # A config library may hand out a new object at each reading.
    return value is not original and not (
        type(value) in (int, float, str) and type(original) is type(value) and value == original
    )


def _undeclared(names: tuple[str, ...], key: str) -> Exception:
    return SettingsError(
        f"data_creator read the hyperparameter {key!r}, which is not in data_keys={names}, so a "
        "warm replica would keep stale data when it changes. Add it to data_keys."
    )

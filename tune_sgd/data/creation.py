"""Calling `data_creator`, and keeping what it made for the next trial where that is safe."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from tune_sgd.data.ray_rows import is_ray_dataset
from tune_sgd.distributed.communicator import Communicator
from tune_sgd.errors import SettingsError
from tune_sgd.settings.groups import DataSettings
from tune_sgd.settings.spec import RunSpec
from tune_sgd.utils import dtensors
from tune_sgd.utils.configs import Path, copy_groups, leaves
from tune_sgd.utils.guarded_config import GuardedConfig
from tune_sgd.utils.seeding import seed_all


@dataclass(frozen=True)
class Data:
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

    def unshare(self, model: Any) -> None:
        unshare(model, [self.train, self.validation])


class DataCache:
    def __init__(self) -> None:
        self._key: object = None
        self._data: Data | None = None

    def get(self, spec: RunSpec[DataSettings], code: Mapping[str, Any], comm: Communicator) -> Data:
        """The data for a run: what the last run had, if `data_keys` allows that.

        Data that is kept must stay as it was made, so a run gets copies of its additions.
        """
        settings, config = spec.settings, spec.load_config()
        key: object = object()
        if settings.data_keys is not None:
            names = tuple(settings.data_keys)
            declared = cloudpickle.dumps({name: config[name] for name in names if name in config})
            # A creator may look at its rank, which only matters if it shards the data itself.
            place = None if settings.shard_data else (comm.rank, comm.size)
            key = (spec.code["data_creator"].digest, settings.data_seed, place, names, declared)
            withheld = config.keys() - set(names)
            # With a new hyperparameter the creator runs again, so that reading it is refused.
            key = key, withheld
            config = GuardedConfig(config, withheld, functools.partial(_undeclared, names))
        if self._data is None or key != self._key:
            self._data = None  # Freed first, so that two data sets never share the memory.
            self._data, self._key = _create(code["data_creator"], config, settings.data_seed), key
        return self._data


def _create(creator: Callable[..., Any], config: dict[str, Any], seed: int) -> Data:
    before = {path: (value, copy_groups(value)) for path, value in leaves(config)}
    seed_all(seed)
    made = creator(config)
    additions = {
        path: v for path, v in leaves(config) if path not in before or _differs(v, *before[path])
    }
    is_list_of_data = isinstance(made, list) and made and _is_torch_data(made[0])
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


def unshare(model: Any, parts: list[Any]) -> None:
    """Gives a model its own copy of each weight that it took from a dataset's tensors."""
    spans = [_span(values) for values in arrays_in(parts)]
    for tensor in (*model.parameters(), *model.buffers()):
        if any(start <= _span(dtensors.local(tensor))[0] < stop for start, stop in spans):
            tensor.data = tensor.data.clone()


def arrays_in(parts: list[Any]) -> list[Any]:
    """The tensors and arrays that these datasets hold."""
    held = [value for part in datasets_in(parts) for value in vars(part).values()]
    held += [item for value in held if isinstance(value, tuple) for item in value]
    return [value for value in held if isinstance(value, torch.Tensor | np.ndarray)]


def datasets_in(parts: list[Any]) -> Iterator[Any]:
    """The loaders, samplers and datasets, with those that they wrap."""
    for part in parts:
        if isinstance(part, Dataset | DataLoader | Sampler) or (
            is_data(part) and hasattr(part, "__dict__")
        ):
            yield part
            inner = [getattr(part, name, None) for name in ("dataset", "sampler")]
            yield from datasets_in([*inner, *getattr(part, "datasets", ())])


def copy_except(value: Any, shared: dict[int, Any]) -> Any:
    """A deep copy that shares the objects in `shared`, which holds them by id."""
    if isinstance(value, np.memmap):
        return value
    try:
        return copy.deepcopy(value, shared)
    except (TypeError, RuntimeError):  # It holds an open file or a lock, and so is no weight.
        return value


def _span(values: Any) -> tuple[int, int]:
    """The addresses of a tensor's or an array's memory."""
    if isinstance(values, np.ndarray):
        return np.lib.array_utils.byte_bounds(values)
    if values.layout != torch.strided:
        return 0, 0
    storage = values.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def _is_torch_data(value: Any) -> bool:
    return isinstance(value, Dataset | DataLoader) or is_ray_dataset(value)


def is_data(value: Any) -> bool:
    is_table = hasattr(value, "iloc")
    if is_table or isinstance(value, torch.Tensor | np.ndarray | str | bytes | Mapping):
        return False
    return _is_torch_data(value) or (hasattr(value, "__getitem__") and hasattr(value, "__len__"))


def _undeclared(names: tuple[str, ...], key: str) -> Exception:
    return SettingsError(
        f"data_creator read the hyperparameter {key!r}, which is not in data_keys={names}, so a "
        "warm replica would keep stale data when it changes. Add it to data_keys."
    )

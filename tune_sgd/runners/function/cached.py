"""`trial.cached`: calls a function, unless a warm replica has its result for equal arguments."""

import hashlib
import io
from collections.abc import Callable, Mapping
from typing import Any

import cloudpickle
import torch

from tune_sgd.data.cache import Cached, WarmCache
from tune_sgd.distributed.communicator import Communicator
from tune_sgd.utils.seeding import isolated_rng
from tune_sgd.utils.serialization import ModulesByName


def call_cached(
    cache: WarmCache,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    seed: int,
    comm: Communicator,
) -> Any:
    """Collective. Returns the trial's own copy of the result."""

    def make() -> Cached:
        with isolated_rng(seed):
            value = function(*args, **kwargs)
        return Cached(value, _parts(value))

    return cache.get(_digest(function), (_digest((args, kwargs)), seed), make, comm).copy()


def _parts(value: Any) -> list[Any]:
    """What a function returned, whether alone or in tuples and dicts."""
    if isinstance(value, Mapping | tuple | list):
        items = value.values() if isinstance(value, Mapping) else value
        return [part for item in items for part in _parts(item)]
    return [] if isinstance(value, torch.nn.Module) else [value]


class _ContentPickler(ModulesByName, cloudpickle.Pickler):
    def persistent_id(self, value: Any) -> str | None:
        # A tensor's own pickle holds its address, which is another in each trial.
        if not isinstance(value, torch.Tensor):
            return None
        content = value.detach().cpu().to_dense().flatten().contiguous().view(torch.uint8)
        return f"{value.shape} {value.dtype} {hashlib.sha256(content.numpy().data).hexdigest()}"


def _digest(value: Any) -> object:
    buffer = io.BytesIO()
    try:
        _ContentPickler(buffer).dump(value)
    except Exception:  # What cannot be compared is made anew in each trial.
        return object()
    return hashlib.sha256(buffer.getbuffer()).digest()

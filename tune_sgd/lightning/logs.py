"""`Logs`: gives `self.log` the values that one process would have, with `sync_dist` or without.

A call is held back until the ranks next meet. Each rank then logs the merged value, so Lightning's
own means, and the callbacks that watch them, are alike on all ranks.
"""

import collections
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from tune_sgd.lightning import internals
from tune_sgd.training.lockstep import Lockstep
from tune_sgd.utils.metrics import plain

#: Lightning's own method, to which `self.log` hands a call.
Record = Callable[..., None]
#: The hook, the logged name, the batch, and the call's number among those of that batch and name.
_Key = tuple[str, str, int, int]


class _LogCall(NamedTuple):
    value: Any
    options: dict[str, Any]
    #: The batch size that the call gave.
    size: int | None


class RankWeight(NamedTuple):
    """How much this rank's logged values weigh in a mean over the ranks."""

    samples: float
    #: The step's losses, each with its factor in the sum that is the whole batch's loss.
    losses: tuple[tuple[float, float], ...] = ()


class Logs:
    """Holds and merges the `self.log` calls of either training or validation."""

    def __init__(self, comm: Lockstep, record: Record) -> None:
        #: Whether every rank logs the same values now, so that none need be held.
        self.is_whole = comm.size == 1
        #: By hook and name, the keywords of the latest call.
        self.options: dict[tuple[str, str], dict[str, Any]] = {}
        self._comm = comm
        self._record = record
        self._held: dict[_Key, _LogCall] = {}
        self._counts: collections.Counter[tuple[str, str, int]] = collections.Counter()

    def log(self, hook: str, name: str, value: Any, batch: int, **options: Any) -> None:
        """Takes a call of `self.log`. `batch` is the index of a validation batch, or -1."""
        size = options.pop("batch_size", None)
        for key in ("sync_dist", "sync_dist_fn", "sync_dist_group"):
            options.pop(key, None)
        call = _LogCall(value.detach() if torch.is_tensor(value) else value, options, size)
        # A torchmetrics object joins the ranks' states by itself.
        if self.is_whole or not (torch.is_tensor(value) or (options["on_step"] and batch < 0)):
            self.emit(hook, name, value, options, size)
        else:
            self._counts[hook, name, batch] += 1
            self._held[hook, name, batch, self._counts[hook, name, batch]] = call

    def emit(self, hook: str, name: str, value: Any, options: dict[str, Any], size: Any) -> None:
        """Passes a value on to Lightning."""
        self.options[hook, name] = options
        # There is no sync function, so sync_dist=True only silences Lightning's advice to sync.
        self._record(hook, name, value, batch_size=size, sync_dist=True, **options)

    def flush(self, part: RankWeight, whole_size: int | None = None) -> None:
        """Collective. Merges and emits the held calls. `whole_size` is the default batch size."""
        if self._comm.size == 1:
            return
        held = self._held
        self._held = {}
        self._counts.clear()
        own = {key: _reading(call, part) for key, call in held.items()}
        new = {key[:2]: call.options for key, call in held.items() if key[:2] not in self.options}
        ranks = self._comm.at("self.log()").gather((own, new, part.samples))
        for _, options, _ in ranks:
            self.options.update(options)
        keys = dict.fromkeys(key for readings, *_ in ranks for key in readings)
        for key in sorted(keys, key=lambda key: key[2]):
            options = held[key].options if key in held else self.options[key[:2]]
            found = [(readings[key], samples) for readings, _, samples in ranks if key in readings]
            value, size = _merged(found, options["reduce_fx"])
            value = self._as_logged(value, held.get(key), found[0][0])
            if value is not None:
                self.emit(key[0], key[1], value, options, size or whole_size)

    def _as_logged(self, value: float, own: _LogCall | None, reading: "_Reading") -> Any:
        """The merged `value` in the form that was logged: a tensor, or this rank's metric."""
        if own is None and reading.is_metric:
            return None
        like: Any = own and own.value
        dtype = like.dtype if torch.is_tensor(like) and like.is_floating_point() else None
        tensor = torch.tensor(value, dtype=dtype, device=self._comm.device)
        if not reading.is_metric:
            return tensor
        if internals.step_value(like) is not None and not math.isnan(value):
            internals.set_step_value(like, tensor)
        return like


class _Reading(NamedTuple):
    value: float
    size: int | None
    #: If the value is a loss of the step, that loss's share.
    share: float | None
    is_metric: bool


def _reading(call: _LogCall, part: RankWeight) -> _Reading:
    is_metric = not torch.is_tensor(call.value)
    tensor = internals.step_value(call.value) if is_metric else call.value
    value = math.nan if tensor is None else float(tensor)
    shares = (share for loss, share in part.losses if _is_same(loss, value))
    return _Reading(value, plain(call.size), next(shares, None), is_metric)


def _is_same(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=1e-6) or (math.isnan(first) and math.isnan(second))


def _merged(found: list[tuple[_Reading, float]], reduce_fx: Any) -> tuple[float, int | None]:
    """The value for the global batch and its size, from each rank's reading and samples."""
    readings, samples = zip(*([each for each in found if each[1]] or found), strict=True)
    values = [each.value for each in readings]
    sizes = [each.size for each in readings]
    size = None if None in sizes else sum(sizes)
    shares = [each.share for each in readings]
    if None not in shares and any(shares):
        # The step's loss. One process logs the whole batch's, whatever reduces the batches later.
        parts = zip(values, shares, strict=True)
        return sum(value * share for value, share in parts if share), size
    how = getattr(reduce_fx, "__name__", reduce_fx).lower()
    if how in ("sum", "max", "min"):
        return {"sum": sum, "max": max, "min": min}[how](values), size  # type: ignore[operator]
    # If all ranks give one size, it may be a constant such as batch_size, so samples decide.
    weights = sizes if size and len(set(sizes)) > 1 else list(samples)
    counted = [(value, weight) for value, weight in zip(values, weights, strict=True) if weight]
    if len({value for value, _ in counted}) < 2:
        return (counted[0][0] if counted else values[0]), size
    return sum(value * weight for value, weight in counted) / sum(weights), size


class Relay:
    """A logger that keeps what is given to `log_metrics`, and ignores all else."""

    def __init__(self, folder: str) -> None:
        super().__init__()
        self.logged: dict[str, Any] = {}
        self._folder = folder

    @property
    def save_dir(self) -> str:
        return self._folder

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self.logged.update({key: value for key, value in metrics.items() if key != "epoch"})

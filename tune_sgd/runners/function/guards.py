"""Likely mistakes in a loop, which would otherwise give a wrong result without a word."""

import re
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tune_sgd.errors import SettingsError, warn
from tune_sgd.runners.function.prepared import Prepared, has_state, refuse_wrapped
from tune_sgd.strategies.clipping import parameters_of
from tune_sgd.training.user_code import mistake, user_frames, user_line
from tune_sgd.utils import dtensors

READ_AHEAD = (
    "The loop reads the prepared loader ahead, or keeps its batches for later, as list(), "
    "itertools.cycle and prefetchers do. Call backward() on each batch before taking the next. To "
    "cycle the loader, write `for step, batch in trial.steps(n, loader)`."
)
KEPT_ITERATOR = (
    "This iterator over the prepared loader has outlived its epoch or loop, or another has begun. "
    "Start one pass in each epoch, or write `for step, batch in trial.steps(n, loader)`."
)
UNUSED_LOADER = (
    "The loop trains on no prepared loader, so every rank works through the same whole batches. "
    "Write `loader = trial.prepare(loader)`, and loop over what it returns."
)
OWN_BATCHES = (
    "No loader is prepared, so each rank makes a batch of its own, and the worker count changes "
    "the batch. Divide its size by trial.world_size, or prepare a loader."
)
#: How Tune and Ray Train answer a call of their `report` from outside their own functions.
_RAYS_ANSWER = r"`report` (is meant to only be called|cannot be used outside)"


def with_inner(optimizers: Sequence[Optimizer]) -> set[Optimizer]:
    """The optimizers, and any that they wrap."""
    return {each for each in _reachable(optimizers) if isinstance(each, Optimizer)}


def refuse_unprepared(optimizer: Optimizer) -> None:
    # One that optimizes an input, such as an adversarial one, is the loop's own business.
    if any(isinstance(parameter, nn.Parameter) for parameter in parameters_of(optimizer)):
        raise mistake(
            f"This {type(optimizer).__name__} was not prepared, so it would be neither averaged "
            "nor checkpointed. Give it and its model to trial.prepare before the loop. To train "
            "more parameters later, call add_param_group on a prepared optimizer."
        )


@contextmanager
def refusing_rays_report() -> Iterator[None]:
    # Tune's only warns, and drops the metrics.
    warnings.filterwarnings("error", _RAYS_ANSWER)
    try:
        yield
    except (UserWarning, RuntimeError) as error:
        if not re.match(_RAYS_ANSWER, str(error)):
            raise
        line = user_line(reversed([*traceback.walk_tb(error.__traceback__)]))
        raise SettingsError(
            f"At {line}: tune.report and ray.train.report do not reach this trial. Write "
            "trial.report(...) there, with no checkpoint."
        ) from None


class Locals:
    """The function's variables that have state, but were not prepared, as the loop begins."""

    def __init__(self, prepared: Prepared) -> None:
        self._prepared = prepared
        known = set(map(id, _reachable(prepared.stateful)))
        found = {
            name: value
            for frame, _ in user_frames()
            for name, value in frame.f_locals.items()
            if has_state(value) and id(value) not in known and not isinstance(value, Optimizer)
        }
        for value in found.values():
            if isinstance(value, nn.Module):
                refuse_wrapped(value)
        self._marks = {name: (value, self._mark(value)) for name, value in found.items()}

    def check(self) -> None:
        """Warns of each variable whose state has changed, since a resumed trial would lose it."""
        for name, (value, mark) in list(self._marks.items()):
            if self._mark(value) == mark:
                continue
            del self._marks[name]
            message = (
                f"`{name}`, a {type(value).__name__}, changes in the loop but was not prepared, so "
                "a paused or resumed trial would lose its state. Give it to trial.prepare."
            )
            if isinstance(value, LRScheduler):
                raise SettingsError(message)
            if not self._prepared.comm.rank:
                warn(message)

    def _mark(self, thing: Any) -> list[str]:
        models = nn.ModuleList(self._prepared.strategy.models)
        saved = {dtensors.local(t).data_ptr() for t in (*models.parameters(), *models.buffers())}
        try:
            return list(_marks(thing.state_dict(), saved))
        except Exception:  # It is not this trial's to understand.
            return []


def _marks(value: Any, saved: set[int]) -> Iterator[str]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _marks(item, saved)
    elif isinstance(value, torch.Tensor):
        own = dtensors.local(value)
        yield "" if own.data_ptr() in saved else repr(own.sum().item())
    elif isinstance(value, int | float | str):
        yield repr(value)


def _reachable(roots: Sequence[Any], depth: int = 4) -> Iterator[Any]:
    """The objects with state among these and their attributes, such as a scheduler's own parts."""
    for root in roots:
        if isinstance(root, nn.Module):
            yield from root.modules()
        elif isinstance(root, list | tuple) and depth:
            yield from _reachable(root, depth - 1)
        elif has_state(root):
            yield root
            # Not a scheduler's optimizer, which has a state of its own.
            parts = getattr(root, "__dict__", {}).values()
            inner = [
                p for p in parts if isinstance(root, Optimizer) or not isinstance(p, Optimizer)
            ]
            yield from _reachable(inner, depth - 1) if depth else ()

"""Likely mistakes in a loop, which would otherwise give a wrong result without a word."""

import re
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from tune_sgd.checkpoint.attributes import checksum
from tune_sgd.checkpoint.stateful import reachable, state_if_any
from tune_sgd.errors import SettingsError
from tune_sgd.runners.function.prepared import Prepared, refuse_wrapped
from tune_sgd.strategies.clipping import parameters_of
from tune_sgd.training import frames
from tune_sgd.training.user_code import mistake, user_line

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
    return {each for each in reachable(optimizers) if isinstance(each, Optimizer)}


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


class UnpreparedSchedulers:
    """Those among the function's variables as the loop begins. A restore could not replay them."""

    def __init__(self, prepared: Prepared) -> None:
        known = set(map(id, reachable(prepared.stateful)))
        self._found: dict[str, tuple[LRScheduler, int]] = {}
        for frame in frames.running_frames().values():
            for name, value in frames.read(frame).items():
                if id(value) in known:
                    continue
                if isinstance(value, nn.Module):
                    refuse_wrapped(value)
                elif isinstance(value, LRScheduler):
                    self._found[name] = value, checksum(state_if_any(value))

    def check(self) -> None:
        for name, (scheduler, built) in self._found.items():
            if checksum(state_if_any(scheduler)) != built:
                raise SettingsError(
                    f"`{name}`, a {type(scheduler).__name__}, changes in the loop but was not "
                    "prepared, so a paused or resumed trial would lose its state. Give it to "
                    "trial.prepare."
                )

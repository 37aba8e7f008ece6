"""An epoch's order of samples, as a function of the seed and the epoch alone."""

import itertools
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import RandomSampler, SequentialSampler

from tune_sgd.data.source import Source
from tune_sgd.errors import SettingsError
from tune_sgd.utils.seeding import derive_seed, isolated_rng


def epoch_order(source: Source, seed: int, epoch: int) -> Sequence[Any]:
    """The dataset's keys in the order of this epoch. From a batch sampler, lists of keys."""
    order_seed = derive_seed("order", seed, epoch)
    sampler = _sampler_of(source)
    if sampler is not None:
        return _draw(sampler, order_seed, epoch)
    if not source.shuffle:
        return range(len(source.dataset))
    generator = torch.Generator().manual_seed(order_seed)
    return torch.randperm(len(source.dataset), generator=generator, device="cpu").tolist()


def repeatable_order(source: Source, seed: int) -> Sequence[Any] | None:
    """The first epoch's order, if the user has a sampler. Raises unless that order repeats."""
    sampler = _sampler_of(source)
    if sampler is None or type(sampler) in (RandomSampler, SequentialSampler):
        return None
    order = epoch_order(source, seed, 0)
    if order != epoch_order(source, seed, 0):
        raise SettingsError(
            f"The {source.role} loader's {type(sampler).__name__} gave two orders for one seed and "
            "epoch, so ranks and resumed runs would disagree. Let it draw from the global "
            "generator of torch, NumPy or Python, or give it a set_epoch(epoch) method."
        )
    return order


def _sampler_of(source: Source) -> Any:
    return source.sampler if source.batch_sampler is None else source.batch_sampler


def _draw(sampler: Any, seed: int, epoch: int) -> list[Any]:
    # A sampler's length may be an estimate. A sampler that goes far beyond it counts as endless.
    most = 10 * len(sampler) + 1000 if hasattr(sampler, "__len__") else 20_000_000
    with isolated_rng(seed):
        _reseed(sampler, seed, epoch)
        order = [_plain_keys(keys) for keys in itertools.islice(sampler, most + 1)]
    if len(order) > most:
        raise SettingsError(
            f"The sampler {type(sampler).__name__} does not end. Let it stop after an epoch, and "
            "use train(num_steps=...) or steps_per_iteration to count in steps."
        )
    return order


def _reseed(sampler: Any, seed: int, epoch: int) -> None:
    if hasattr(sampler, "set_epoch"):
        sampler.set_epoch(epoch)
    for name, value in getattr(sampler, "__dict__", {}).items():
        if isinstance(value, torch.Generator):
            value.manual_seed(seed)
        elif isinstance(value, random.Random | np.random.RandomState):
            value.seed(seed % 2**32)
        elif isinstance(value, np.random.Generator):
            value.bit_generator.state = type(value.bit_generator)(seed).state
        elif name in ("sampler", "batch_sampler"):
            _reseed(value, derive_seed(seed), epoch)


def _plain_keys(keys: Any) -> Any:
    if type(keys) is int:
        return keys
    if hasattr(keys, "tolist"):
        return keys.tolist()
    # Copied, since a batch sampler may refill one list.
    return [_plain_keys(key) for key in keys] if isinstance(keys, list) else keys

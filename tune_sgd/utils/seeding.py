"""Seeding the global generators of Python, NumPy, torch and this rank's GPU together."""

import functools
import hashlib
import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from tune_sgd.utils import rehearsal

RngState = tuple[Any, Any, torch.Tensor, torch.Tensor | None]
#: Seeds are hashed in blocks, because between steps the CPU's caches are cold and a hash is slow.
_STEPS_AT_ONCE = 64


def derive_seed(*parts: int | str) -> int:
    """A seed that depends on all the parts, so that neighbouring steps and ranks are unrelated."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def step_seed(seed: int, step: int, rank: int) -> int:
    return _step_seeds(seed, step // _STEPS_AT_ONCE, rank)[step % _STEPS_AT_ONCE]


@functools.lru_cache(256)  # A replica may run many virtual ranks.
def _step_seeds(seed: int, block: int, rank: int) -> list[int]:
    steps = range(block * _STEPS_AT_ONCE, (block + 1) * _STEPS_AT_ONCE)
    return [derive_seed("step", seed, step, rank) for step in steps]


def seed_all(seed: int) -> None:
    """In the steps of a rehearsal, every rank gets the same seed in place of its own."""
    running = rehearsal.running
    _seed_all(running.plan.draws if running and running.removes_chance else seed)


def _seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    # torch.manual_seed also visits every kind of accelerator, which costs more than a small step.
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def get_rng_state() -> RngState:
    on_gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    return random.getstate(), np.random.get_state(), torch.get_rng_state(), on_gpu


def rng_fingerprint() -> bytes:
    """Changes whenever any of the generators is drawn from."""
    python, numpy, *tensors = get_rng_state()
    return pickle.dumps((python, numpy, [each.numpy() for each in tensors if each is not None]))


def set_rng_state(state: RngState) -> None:
    random.setstate(state[0])
    np.random.set_state(state[1])
    torch.set_rng_state(state[2])
    if state[3] is not None:
        torch.cuda.set_rng_state(state[3])


@contextmanager
def isolated_rng(seed: int | None = None) -> Iterator[None]:
    """Runs a block, seeded if asked, and leaves the generators as they were."""
    outer = get_rng_state()
    try:
        if seed is not None:
            _seed_all(seed)
        yield
    finally:
        set_rng_state(outer)

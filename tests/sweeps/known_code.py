"""Code whose checksums are pinned, with many forms that each Python compiles in its own way.

It needs only the standard library, so any Python can print them:
`python -m tests.sweeps.known_code`.
"""

import abc
import argparse
import dataclasses
import enum
import functools
import logging
import pathlib
import typing

from tune_sgd.trial.checksums import checksum

ARGS = argparse.Namespace(width=8, depth=2, num_samples=4)
RATES = {"low": 0.1, "high": 0.5, "unused": 9}
KINDS = {"a", "b", "c", ("d", 1)}
ROOT = pathlib.PurePosixPath("data")
LOG = logging.getLogger("known")
CACHE = {"warm": 1}
Pair = typing.Optional[tuple[int, int]]  # noqa: UP045


class Mode(enum.Enum):
    FAST = 1
    EXACT = "exact"


class Shape(typing.NamedTuple):
    rows: int
    columns: int = 3


@dataclasses.dataclass(frozen=True, order=True)
class Options:
    mode: Mode = Mode.FAST
    sizes: list[int] = dataclasses.field(default_factory=lambda: [1, 2])


class Base(abc.ABC):
    @abc.abstractmethod
    def forward(self, inputs): ...


class Net(Base):
    """A model."""

    scale = 2.5

    def __init__(self, args, *, bias=True):
        super().__init__()
        self.sizes = [args.width * n for n in range(args.depth) if n or bias]
        self.calls = 0

    def forward(self, inputs):
        self.calls = inputs
        return dict.fromkeys(KINDS, inputs[1:3])

    @functools.cached_property
    def total(self):
        return sum(size**2 for size in self.sizes)


@functools.cache
def rate(name="low"):
    return RATES["low"] if name in {"low", "tiny"} else RATES.get("high", -1)


def remembered(key, value, memo={"seen": 0}):  # noqa: B006
    memo[key] = value
    CACHE[key] += value


def make_train(offset, steps):
    count = 0

    def train(config, trial):
        nonlocal count

        class Local:
            size: Pair = (1, offset)

        def inner(x: Pair = None) -> Shape:
            return Shape(x or offset)

        try:
            with open(ROOT / f"{config['name']!r:>{offset}}.{count:03d}") as file:
                while line := file.readline():
                    count += 1
                    steps.append(line)
        except (OSError, ValueError) as error:
            LOG.warning("no %s", error)
        finally:
            remembered("a", 1)
        match config:
            case {"lr": float(lr), **rest} if not rest:
                return lr * rate(), Local, inner
        return Net(ARGS, bias=False), Options(), [lambda: offset for _ in range(2)]

    return train


KNOWN = {
    "closure": make_train(3, ["warm"]),
    "class": Net,
    "instances": [Net(ARGS), Options(Mode.EXACT), Shape(1), Mode.FAST],
    "partial": functools.partial(rate, name="high"),
    "lambdas": [lambda: 1, lambda x: lambda: x + 1, (lambda x: lambda y=2: x - y)(5)],
}

if __name__ == "__main__":
    print({name: checksum(value) for name, value in KNOWN.items()})

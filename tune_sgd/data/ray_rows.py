"""A `ray.data.Dataset` as a stream of rows, in an order that a seed repeats."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from tune_sgd.errors import SettingsError
from tune_sgd.patches import ray_data
from tune_sgd.utils.seeding import derive_seed

#: The rows of about so many bytes are shuffled together.
WINDOW_BYTES = 128 << 20
#: Windows grow by this many rows, and not by Ray's blocks, whose sizes depend on the cluster.
_CHUNK_ROWS = 256
Columns = dict[str, np.ndarray]


def is_ray_dataset(value: Any) -> bool:
    module = sys.modules.get("ray.data.dataset")
    return module is not None and isinstance(value, module.Dataset)


@dataclass(eq=False)
class RayRows(IterableDataset[dict[str, Any]]):
    """The rows of a Ray Dataset, each a dict of NumPy values."""

    original: Any
    #: Whether a training epoch shuffles it.
    shuffles: bool = True

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return self.rows(seed=None, shuffle=False)

    @property
    def is_lazy(self) -> bool:
        return not isinstance(self.original, sys.modules["ray.data.dataset"].MaterializedDataset)

    def check_repeatable(self) -> None:
        if step := ray_data.unseeded_step(self.original):
            raise SettingsError(
                f"The Ray Dataset's {step} is random and has no seed, so an interrupted epoch "
                "could not go on. Give it seed=0, or give a reader "
                "shuffle=ray.data.FileShuffleConfig(seed=0)."
            )

    def rows(self, seed: int | None, shuffle: bool) -> Iterator[dict[str, Any]]:
        """With a `seed`, the dataset's own shuffles that vary by execution vary by that."""
        dataset = ray_data.repeatable_copy(self.original, seed or 0)
        if shuffle and not self.is_lazy:
            dataset = dataset.randomize_block_order(seed=derive_seed("blocks", seed or 0) % 2**31)
        chunks = dataset.iter_batches(batch_size=_CHUNK_ROWS, batch_format="numpy")
        generator = np.random.default_rng(seed)
        for window, count in _windows(chunks, WINDOW_BYTES if shuffle else 0):
            for place in generator.permutation(count) if shuffle else range(count):
                chunk, row = divmod(place, _CHUNK_ROWS)
                yield {name: _own(column[row]) for name, column in window[chunk].items()}
            window.clear()


def _windows(chunks: Iterator[Columns], least_bytes: int) -> Iterator[tuple[list[Columns], int]]:
    """Lists of chunks, each with its number of rows."""
    window: list[Columns] = []
    count = 0
    size = 0
    for chunk in chunks:
        # Copied, since a view would keep its whole block in the object store.
        window.append({name: column.copy() for name, column in chunk.items()})
        count += len(next(iter(chunk.values())))
        size += sum(map(_bytes_of, chunk.values()))
        if size >= least_bytes:
            yield window, count
            window = []
            count = 0
            size = 0
    if window:
        yield window, count


def _bytes_of(column: np.ndarray) -> int:
    if column.dtype != object:
        return column.nbytes
    return sum(item.nbytes if hasattr(item, "nbytes") else sys.getsizeof(item) for item in column)


def _own(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else value

"""A `ray.data.Dataset` as a stream of rows, in an order that a seed repeats."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from tune_sgd.errors import SettingsError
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
    """Each row is a dict of NumPy values."""

    original: Any
    #: Whether a training epoch shuffles it.
    shuffles: bool = True

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return self.rows(seed=None, shuffle=False)

    @property
    def is_lazy(self) -> bool:
        return not isinstance(self.original, sys.modules["ray.data.dataset"].MaterializedDataset)

    def check_repeatable(self) -> None:
        for step in self.original._logical_plan.dag.post_order_iter():
            if is_unseeded(step):
                raise SettingsError(
                    f"The Ray Dataset's {step.name} is random and has no seed, so an interrupted "
                    "epoch could not go on. Give it seed=0, or give a reader "
                    "shuffle=ray.data.FileShuffleConfig(seed=0)."
                )

    def rows(self, seed: int | None, shuffle: bool) -> Iterator[dict[str, Any]]:
        """With a `seed`, the dataset's own shuffles that vary by execution vary by that."""
        dataset = _to_execute(self.original, seed)
        if shuffle and not self.is_lazy:
            dataset = dataset.randomize_block_order(seed=derive_seed("blocks", seed or 0) % 2**31)
        chunks = dataset.iter_batches(batch_size=_CHUNK_ROWS, batch_format="numpy")
        generator = np.random.default_rng(seed)
        for window, count in _windows(chunks, WINDOW_BYTES if shuffle else 0):
            for place in generator.permutation(count) if shuffle else range(count):
                chunk, row = divmod(place, _CHUNK_ROWS)
                yield {name: _own(column[row]) for name, column in window[chunk].items()}
            window.clear()


def _to_execute(original: Any, seed: int | None) -> Any:
    """A copy with settings of its own."""
    dataset = type(original).copy(original)
    context = dataset._context = original.context.copy()
    dataset._logical_plan = type(original._logical_plan)(original._logical_plan.dag, context)
    context.execution_options.preserve_order = True
    context.enable_progress_bars = context.print_on_execution_start = False
    # Left alone, it counts this process's executions, and so starts again after a resume.
    context._execution_idx = (seed or 0) % 2**31
    # A task that waits for a paused epoch to read on would keep the CPU that validation needs.
    context._max_num_blocks_in_streaming_gen_buffer = None
    return dataset


def is_unseeded(step: Any) -> bool:
    if getattr(getattr(step, "fn", None), "__name__", None) == "random_sample":
        return getattr((step.fn_args or [None])[0], "seed", 0) is None
    if factory := getattr(step, "shuffle_config_factory", None):
        # For shuffle="files", it makes up a seed from the clock.
        shuffle = factory() if factory() is factory() else "files"
    else:
        of_files = getattr(getattr(step, "datasource", None), "_shuffle", None)
        shuffle = of_files or getattr(step, "seed_config", None)
    return shuffle is not None and getattr(shuffle, "seed", None) is None


def _windows(chunks: Iterator[Columns], least_bytes: int) -> Iterator[tuple[list[Columns], int]]:
    """Lists of chunks, each with its number of rows."""
    window: list[Columns] = []
    count = size = 0
    for chunk in chunks:
        # Copied, since a view would keep its whole block in the object store.
        window.append({name: column.copy() for name, column in chunk.items()})
        count += len(next(iter(chunk.values())))
        size += sum(map(_bytes_of, chunk.values()))
        if size >= least_bytes:
            yield window, count
            window, count, size = [], 0, 0
    if window:
        yield window, count


def _bytes_of(column: np.ndarray) -> int:
    if column.dtype != object:
        return column.nbytes
    return sum(item.nbytes if hasattr(item, "nbytes") else sys.getsizeof(item) for item in column)


def _own(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else value

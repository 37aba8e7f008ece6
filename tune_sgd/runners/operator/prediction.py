"""`predict`: each rank's outputs for a chunk of the data, and joining them in the data's order."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from tune_sgd.data.batches import compacted, slice_batch, to_device
from tune_sgd.data.loader import ShardedLoader
from tune_sgd.data.splitting import Cursor, LocalBatch, even_parts
from tune_sgd.errors import SettingsError
from tune_sgd.runners.operator.operator import TrainingOperator, inference_models
from tune_sgd.utils.seeding import derive_seed, seed_all

#: A call returns once the ranks' outputs together are this large.
CHUNK_BYTES = 32 << 20


class Chunk(NamedTuple):
    """What one call of `predict` brings back from a rank."""

    #: For each global batch, this rank's outputs: one for each micro-batch.
    outputs: list[list[Any]]
    #: Where the next chunk begins. None at the data's end.
    cursor: Cursor | None


class Predictions:
    """One pass of `predict` over a loader, which stays open between chunks."""

    def __init__(self, operator: TrainingOperator, loader: ShardedLoader, cursor: Cursor) -> None:
        self.cursor: Cursor | None = cursor
        self._operator = operator
        self._loader = loader
        self._batches: Iterator[LocalBatch] = loader.read(0, cursor)

    def next_chunk(self, most_bytes: int) -> Chunk:
        """Collective."""
        with self._operator._tune_sgd.state.running_loop():
            return self._next_chunk(most_bytes)

    def _next_chunk(self, most_bytes: int) -> Chunk:
        state = self._operator._tune_sgd.state
        size = 0
        outputs: list[list[Any]] = []
        comm = state.strategy.comm
        state.modes.set(False)
        for model in inference_models(self._operator):
            model.eval()
        while self.cursor is not None and size < most_bytes:
            local = next(self._batches, None)
            self._loader.check_alike(local, comm)
            self.cursor = None if local is None or local.last else local.cursor
            if local is not None:
                outputs.append([])
                for rank, part in self._loader.parts_of(local):
                    state.switch_to(rank)
                    seed_all(derive_seed("predict", state.seed, *local.cursor.samples, rank))
                    with torch.no_grad(), state.strategy.precision.autocast():
                        outputs[-1] += self._predict(part)
                size += sum(comm.gather(_bytes(outputs[-1])))
        return Chunk(outputs, self.cursor)

    def _predict(self, local: LocalBatch) -> Iterator[Any]:
        operator = self._operator
        most = operator._tune_sgd.weights.micro_batch_size or local.size
        parts = even_parts(local.size, math.ceil(local.size / most)) if local.samples else ()
        for part in parts:
            batch = local.batch if len(parts) == 1 else slice_batch(local.batch, part, local.size)
            output = type(operator).predict_batch(operator, to_device(batch, operator.device))
            _check(output, len(part))
            yield compacted(output)


def in_order(ranks: Sequence[Chunk]) -> Iterator[Any]:
    """The outputs of one chunk. A batch is cut into consecutive parts, by rank."""
    for batch in zip(*(rank.outputs for rank in ranks), strict=True):
        yield from itertools.chain.from_iterable(batch)


def joined(outputs: Sequence[Any]) -> Any:
    first = outputs[0]
    if isinstance(first, Mapping):
        return {key: joined([each[key] for each in outputs]) for key in first}
    if isinstance(first, tuple):
        columns = [joined(column) for column in zip(*outputs, strict=True)]
        return type(first)(*columns) if hasattr(first, "_fields") else tuple(columns)
    if isinstance(first, list):
        return list(itertools.chain.from_iterable(outputs))
    if len(shapes := {tuple(each.shape[1:]) for each in outputs}) > 1:
        raise SettingsError(
            f"The outputs of different batches have rows of the shapes {sorted(shapes)[:3]}, so "
            "they cannot be joined. Override predict_batch to return a list with an item for each "
            "sample, without its padding."
        )
    return torch.cat(list(outputs)) if torch.is_tensor(first) else np.concatenate(outputs)


def _check(output: Any, samples: int) -> None:
    if isinstance(output, Mapping | tuple):
        for part in output.values() if isinstance(output, Mapping) else output:
            _check(part, samples)
        return
    shape = [len(output)] if isinstance(output, list) else getattr(output, "shape", None)
    if not shape or shape[0] != samples:
        found = type(output).__name__ + ("" if shape is None else f" of shape {tuple(shape)}")
        raise SettingsError(
            f"predict_batch gave a {found} for {samples} samples. Override it to return a tensor "
            "with a row for each sample, a list with an item for each, or a tuple or dict of those."
        )


def _bytes(output: Any) -> int:
    if isinstance(output, Mapping | list | tuple):
        return sum(map(_bytes, output.values() if isinstance(output, Mapping) else output))
    return int(getattr(output, "nbytes", len(output) if isinstance(output, str | bytes) else 8))

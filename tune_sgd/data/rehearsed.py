"""The data of a rehearsal: a few batches, whose samples are the same on any number of workers."""

import dataclasses
import functools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from torch.utils.data import SequentialSampler, Subset

from tune_sgd.data.batches import leaves
from tune_sgd.data.order import epoch_order
from tune_sgd.data.ray_rows import RayRows
from tune_sgd.data.source import Source
from tune_sgd.data.splitting import BatchSplitter, LocalBatch
from tune_sgd.utils.rehearsal import BATCHES, Rehearsal, Running
from tune_sgd.utils.seeding import derive_seed, seed_all


def cut_short(source: Source, plan: Rehearsal, seed: int) -> Source:
    """`source` as a rehearsal reads it. Whole batches are counted by `announced`."""
    if source.is_prebatched or source.is_cut_short:
        return source
    changes: dict[str, Any] = {"is_cut_short": True}
    if plan.jitter:
        changes["collate"] = functools.partial(_collate_shuffled, source.collate)
    if source.role != "training" and not plan.cuts_validation:
        return dataclasses.replace(source, **changes)
    # Lightning's ranks may take turns at the validation batches.
    count = BATCHES if source.role == "training" else max(BATCHES, plan.workers)
    if source.batch_size is None:
        limit = sum(map(len, epoch_order(source, seed, 0)[:count]))
    else:
        limit = count * source.batch_size
    is_indexed = not source.is_iterable and not isinstance(source.dataset, RayRows)
    is_in_order = source.sampler is None or type(source.sampler) is SequentialSampler
    if source.role != "training" and is_indexed and is_in_order and source.batch_size:
        # Validation data is often sorted by class, and a score such as AUC needs several.
        length = min(len(source.dataset), source.limit or len(source.dataset))
        changes["sampler"] = np.linspace(0, length - 1, min(limit, length), dtype=int).tolist()
    return dataclasses.replace(source, limit=min(limit, source.limit or limit), **changes)


def announced(
    read: Callable[[], Iterable[LocalBatch]],
    source: Source,
    splitter: BatchSplitter,
    running: Running,
) -> Iterator[LocalBatch]:
    """The batches from `read`. It tells `running` which samples each one has."""
    running.has_fixed_batches |= source.is_prebatched
    is_cut = source.is_prebatched and (source.role == "training" or running.plan.cuts_validation)
    running.is_loading = True
    for local in read():
        running.is_loading = False
        part = range(0) if splitter.virtual else splitter.cut(local.total)[0]
        is_shuffled = running.plan.jitter and not source.is_prebatched
        running.rows = _shuffled(part) if is_shuffled else list(part)
        running.total = local.total
        running.batches.append((source.role, local.total))
        running.widths.append(
            [tuple(t.shape[1:]) for t in leaves(local.batch) if hasattr(t, "shape")]
        )
        if is_cut and sum(local.cursor.samples) >= BATCHES:
            yield local._replace(last=True)
            return
        yield local
        running.is_loading = True
    running.is_loading = False


def load_alike(dataset: Any, keys: Sequence[Any], plan: Rehearsal) -> list[Any]:
    """Seeds each sample by its key, so that its augmentation does not depend on the rank."""
    inner = dataset
    while type(inner) is Subset:
        inner = inner.dataset
    if getattr(inner, "__getitems__", None):
        seed_all(derive_seed(plan.draws, bool(plan.jitter)))
        return list(dataset.__getitems__(list(keys)))
    samples = {}
    # A dataset may have a generator of its own, whose draws follow the order of loading.
    for place in _shuffled(range(len(keys))) if plan.jitter else range(len(keys)):
        seed_all(derive_seed(plan.draws, repr(keys[place])))
        samples[place] = dataset[keys[place]]
    seed_all(plan.draws)
    return [samples[place] for place in range(len(keys))]


def _collate_shuffled(collate: Callable[[Any], Any], samples: list[Any]) -> Any:
    # What a collate function draws cannot be made alike, so a control run draws otherwise.
    seed_all(random.getrandbits(31))
    return collate(_shuffled(samples))


def _shuffled(items: Sequence[Any]) -> list[Any]:
    """The same permutation for each length. It is no reversal or rotation, which mixup uses."""
    shuffled = list(items)
    random.Random(0).shuffle(shuffled)
    return shuffled

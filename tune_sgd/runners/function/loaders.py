"""What `prepare` and `prepare_eval` return for a `DataLoader`."""

import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType, FrameType
from typing import Any

import torch
from torch.utils.data import DataLoader

from tune_sgd.data.batches import to_device
from tune_sgd.data.loader import ShardedLoader
from tune_sgd.data.proxy import Proxy
from tune_sgd.data.ray_rows import RayRows, is_ray_dataset
from tune_sgd.data.source import describe
from tune_sgd.data.splitting import Cursor
from tune_sgd.data.whole import whole_loader
from tune_sgd.runners.function import guards
from tune_sgd.runners.function.loop import FunctionLoop
from tune_sgd.settings.checks import check_count
from tune_sgd.settings.groups import DataSettings
from tune_sgd.training.user_code import mistake, user_frames
from tune_sgd.utils.seeding import derive_seed, isolated_rng, seed_all


def as_loader(thing: Any, options: Mapping[str, Any]) -> Any:
    """A `DataLoader` over the rows of a Ray Dataset. Anything else is returned as it is."""
    if not is_ray_dataset(thing):
        return thing
    known = ("batch_size", "collate_fn", "shuffle", "drop_last")
    if "batch_size" not in options or options.keys() - set(known):
        raise mistake(
            "A Ray Dataset needs the keyword batch_size, which is the global batch, and may have "
            f"{', '.join(known[1:])}. It got {', '.join(options) or 'none'}."
        )
    keywords = {**options, "batch_size": check_count("batch_size", options["batch_size"])}
    return DataLoader(RayRows(thing, keywords.pop("shuffle", True)), **keywords)


def check_options(objects: Sequence[Any], options: Mapping[str, Any]) -> None:
    if options and not any(map(is_ray_dataset, objects)):
        raise mistake(f"{next(iter(options))} is for a Ray Dataset. Give it to your DataLoader.")


class _Resized(Proxy):
    """A dataset or sampler whose length is this rank's part of it."""

    def __init__(self, original: Any, length: int) -> None:
        super().__init__(original)
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, key: Any) -> Any:
        return self._original[key]

    def __iter__(self) -> Iterator[Any]:
        yield from self._original


class _Loader(Proxy):
    """A total over this rank's samples, divided by `len(loader.dataset)`, is a mean."""

    def __init__(self, original: DataLoader[Any], loop: FunctionLoop) -> None:
        super().__init__(original)
        self._loop = loop
        self._comm = loop.prepared.comm

    @property
    def dataset(self) -> Any:
        return self._resized(self._original.dataset)

    @property
    def sampler(self) -> Any:
        return self._resized(self._original.sampler)

    def __len__(self) -> int:
        return len(self._original)

    def _resized(self, whole: Any) -> Any:
        if not hasattr(whole, "__len__") or (length := self._own_length(len(whole))) == len(whole):
            return whole
        return _Resized(whole, length)

    def _own_length(self, whole: int) -> int:
        raise NotImplementedError

    def _placed(self, batch: Any) -> Any:
        return batch if self._comm.device.type == "cpu" else to_device(batch, self._comm.device)


class TrainingLoader(_Loader):
    """Each epoch's training pass is cut among the ranks. Any other gives every rank all data."""

    def __init__(self, original: DataLoader[Any], loop: FunctionLoop) -> None:
        super().__init__(original, loop)
        #: The functions that made the training pass, and the call that last took its length.
        self._trained_in: set[CodeType] = set()
        self._measured_in: FrameType | None = None
        self._was_whole = False

    def __iter__(self) -> Iterator[Any]:
        loop = self._loop
        if (token := loop.begin_pass()) is None:
            yield from self._whole()
            return
        self._trained_in = {frame.f_code for frame, _ in user_frames()}
        self._was_whole = False
        try:
            while (local := loop.next_batch(token)) is not None:
                yield local.batch
        finally:
            loop.end_pass(token)

    def _whole(self) -> Iterator[Any]:
        loop = self._loop
        measured_in = self._measured_in
        self._measured_in = None
        if any(frame is measured_in for frame, _ in user_frames()):
            raise mistake(
                "len(loader.dataset) was this rank's part of the training pass, but this further "
                "pass reads all samples. Take the length after it, or score the training data "
                "through trial.prepare_eval(DataLoader(...))."
            )
        self._was_whole = True
        began = (loop.is_open, loop.prepared.state.position.epoch)
        try:
            for batch in self._original:
                is_kept = began != (loop.is_open, loop.prepared.state.position.epoch)
                if is_kept and loop.is_open and torch.is_grad_enabled():
                    raise mistake(guards.KEPT_ITERATOR)
                loop.reads_whole = loop.is_open
                yield self._placed(batch)
        finally:
            loop.reads_whole = False

    def _own_length(self, whole: int) -> int:
        batches = self._loop.batches
        if not self._loop.is_after_pass or self._was_whole or not batches or not batches.total:
            return whole
        if batches.loader.per_rank or self._comm.size == 1:
            return whole
        frame, _ = next(user_frames(), (sys._getframe(), 0))
        self._measured_in = None if frame.f_code in self._trained_in else frame
        return max(1, round(whole * batches.handed / batches.total))


class EvaluationLoader(_Loader):
    """Each rank reads all of it, unless it `splits`. A stream, or tiny data, is never cut."""

    def __init__(
        self, original: DataLoader[Any], loop: FunctionLoop, settings: DataSettings, splits: bool
    ) -> None:
        """Collective."""
        super().__init__(original, loop)
        comm = self._comm.at("prepare_eval()")
        source = describe(original, "validation", settings, {}, comm.rank, comm.size)
        self._limit = source.limit
        # By data_seed, so that every trial is scored on the same samples.
        self._loader = ShardedLoader(source, comm, settings.shard_data, settings.data_seed, 1)
        shares = self._loader.shares()
        all_have_some = all(comm.gather(any(local.samples for local in shares or ())))
        can_cut = all_have_some or bool(self._loader.scatter)
        self._is_cut = self._loader.per_rank or (splits and can_cut)
        if not self._is_cut:
            self._loader = whole_loader(self._loader, comm, settings.data_seed)
            shares = self._loader.shares()
        loop.run.loaders.add(self._loader)
        self._length = None if shares is None else sum(bool(local.samples) for local in shares)
        self._samples = sum(local.samples for local in shares or ())
        self._total = sum(local.total for local in shares or ())

    def __len__(self) -> int:
        if self._length is not None:
            return self._length
        whole = len(self._original)
        if self._limit is None or self._original.batch_size is None:
            return whole
        return min(whole, int(-(-self._limit // self._original.batch_size)))

    def __iter__(self) -> Iterator[Any]:
        loop = self._loop
        counts = self._loop.reports.counts
        start = time.perf_counter()
        self._comm.at("an evaluation loop")
        loop.prepared.share_buffers()
        counts.begin_evaluation(id(self))
        loop.evaluates_whole = not self._is_cut
        loop.evaluated_at = loop.progress
        scored = loop.prepared.state.scored
        scored.begin_validation()
        rank = self._comm.rank if self._is_cut else 0
        try:
            with isolated_rng():
                for index, local in enumerate(self._loader.read(0, Cursor())):
                    if not local.samples:
                        continue
                    if self._is_cut and id(self) in counts.evaluated:
                        counts.evaluated[id(self)] += local.samples
                    seed_all(derive_seed("validate", loop.seed, index, rank))
                    loop.is_evaluating = True
                    yield self._placed(local.batch)
            self._comm.idle()
        finally:
            loop.is_evaluating = False
            scored.is_validating = False
            loop.run.evaluation_s += time.perf_counter() - start

    def _own_length(self, whole: int) -> int:
        if self._limit is not None:
            return min(whole, self._limit) if self._length is None else self._samples
        return round(whole * self._samples / self._total) if self._total else whole

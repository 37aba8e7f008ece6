"""The trial's loaders in place of accelerate's, which pad the last batch with repeated samples."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from accelerate.data_loader import SeedableRandomSampler
from torch.utils.data import RandomSampler

from tune_sgd.data.loader import ShardedLoader
from tune_sgd.data.source import Source
from tune_sgd.data.splitting import BatchSplitter
from tune_sgd.distributed.communicator import Communicator
from tune_sgd.errors import SettingsError
from tune_sgd.huggingface.alone import Alone
from tune_sgd.huggingface.construction import splits_batches
from tune_sgd.huggingface.settings import TransformersSettings
from tune_sgd.runners.framework.feeds import EvaluationFeed, Place, TrainingFeed, source_of
from tune_sgd.runners.framework.fit import Fit
from tune_sgd.utils.wrapping import replaced, wrap


class _Joined:
    """Joins the per-device batches of a batch sampler into global batches."""

    def __init__(self, batch_sampler: Any, ranks: int) -> None:
        self.batch_sampler = batch_sampler
        self._ranks = ranks

    def __iter__(self) -> Iterator[list[Any]]:
        batches = map(list, self.batch_sampler)
        while joined := [*itertools.chain(*itertools.islice(batches, self._ranks))]:
            yield joined


class WholeFeed(EvaluationFeed):
    """All of an evaluation set, on every rank."""

    #: Called as a pass begins.
    on_read: Callable[[], None]
    #: Collective. Builds a feed of this rank's part of each batch.
    split: Callable[[], EvaluationFeed]

    def __iter__(self) -> Iterator[Any]:
        self.on_read()
        return super().__iter__()


class _SplitFeed(EvaluationFeed):
    """This rank's part of each batch of an evaluation set."""

    alone: Alone
    ranks: int

    def __iter__(self) -> Iterator[Any]:
        for batch in super().__iter__():
            assert self.current is not None
            self.alone.has_repeated |= self.current.total < self.ranks
            yield batch


class Loaders:
    """Intercepts the trainer's methods that build loaders, and wraps what they return."""

    training: TrainingFeed

    def __init__(self, fit: Fit[TransformersSettings], trainer: Any, alone: Alone) -> None:
        self._alone = alone
        self._fit = fit
        self._trainer = trainer
        wrap(trainer, "get_train_dataloader", self._for_training)
        wrap(trainer, "get_eval_dataloader", self._for_evaluation)

    def _for_training(self, create: Callable[..., Any]) -> Any:
        loader = self._unprepared(create)
        if hasattr(self, "training"):
            return loader  # A later call comes from a callback, which gets all the data.
        fit = self._fit
        args = self._trainer.args
        source = self._source(loader, "training")
        seed = args.seed if args.data_seed is None else args.data_seed
        sampler = source.sampler
        if type(sampler) is RandomSampler:
            # Replaces it as accelerate would, so that the order is that of the plain Trainer.
            options = sampler.data_source, sampler.replacement, sampler.num_samples
            shuffled = SeedableRandomSampler(*options, data_seed=seed)
            source = dataclasses.replace(source, sampler=shuffled)
        sharded = fit.run.training_loader(source, seed, [self._trainer.model])
        fit.places = fit.places or [Place()]
        self.training = TrainingFeed(loader, sharded, fit.places[0], fit.comm, lambda: None)
        return self.training

    def _for_evaluation(self, create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        fit = self._fit
        loader = self._unprepared(create, *args, **kwargs)
        source = self._source(loader, "validation")
        if self._alone.splits or fit.comm.size == 1:
            return self._split(loader, source)
        alone = Communicator(0, 1, fit.comm.device, fit.comm.backend)
        feed = WholeFeed(loader, self._sharded(source, alone))
        feed.on_read = self._alone.begin
        feed.split = functools.partial(self._split, loader, source)
        return feed

    def _split(self, loader: Any, source: Source) -> EvaluationFeed:
        feed = _SplitFeed(loader, self._sharded(source, self._fit.comm.at("the loaders")))
        feed.alone = self._alone
        feed.ranks = self._fit.comm.size
        return feed

    def _sharded(self, source: Source, comm: Communicator) -> ShardedLoader:
        # The trainer gathers after each batch, so a rank with no share needs a padding batch.
        splitter = BatchSplitter(comm.rank, comm.size)
        sharded = ShardedLoader(source, comm, True, self._fit.spec.settings.data_seed, 1, splitter)
        self._fit.run.loaders.add(sharded)
        return sharded

    def _unprepared(self, create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with replaced(self._trainer.accelerator, "prepare_data_loader", lambda given, **_: given):
            return create(*args, **kwargs)

    def _source(self, loader: Any, role: str) -> Source:
        if hasattr(loader, "base_dataloader"):
            raise SettingsError(
                f"The {role} loader was prepared by accelerate outside the Trainer's own method "
                "for it. Return a plain DataLoader: the trial cuts it among the ranks."
            )
        source = source_of(loader, role)
        comm = self._fit.comm
        # A rehearsal on one worker has the trial's global batch.
        workers = self._fit.spec.rehearsal.workers if self._fit.spec.rehearsal else comm.size
        ranks = 1 if splits_batches(self._trainer) else workers
        batches = source.batch_sampler
        options = dict(source.process_options)
        options["pin_memory"] &= comm.device.type != "cpu"
        return dataclasses.replace(
            source,
            batch_size=source.batch_size and source.batch_size * ranks,
            batch_sampler=_Joined(batches, ranks) if batches is not None and ranks > 1 else batches,
            process_options=options,
        )

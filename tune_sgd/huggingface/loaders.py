"""The trial's loaders in place of accelerate's, which pad the last batch with repeated samples."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from accelerate.data_loader import SeedableRandomSampler
from torch.utils.data import RandomSampler

from tune_sgd.data.loader import ShardedLoader
from tune_sgd.data.source import Source
from tune_sgd.data.splitting import BatchSplitter
from tune_sgd.errors import SettingsError
from tune_sgd.huggingface.construction import splits_batches
from tune_sgd.runners.framework.feeds import EvaluationFeed, Place, TrainingFeed, source_of
from tune_sgd.runners.framework.fit import Fit
from tune_sgd.runners.framework.wrapping import replaced, wrap


class _Joined:
    """A batch sampler whose batches are each rank's, as one whose batches are global."""

    def __init__(self, batch_sampler: Any, ranks: int) -> None:
        self.batch_sampler, self._ranks = batch_sampler, ranks

    def __iter__(self) -> Iterator[list[Any]]:
        batches = map(list, self.batch_sampler)
        while joined := [*itertools.chain(*itertools.islice(batches, self._ranks))]:
            yield joined


class Loaders:
    training: TrainingFeed

    def __init__(self, fit: Fit[Any], trainer: Any) -> None:
        self._fit, self._trainer = fit, trainer
        wrap(trainer, "get_train_dataloader", self._for_training)
        wrap(trainer, "get_eval_dataloader", self._for_evaluation)

    def _for_training(self, create: Callable[..., Any]) -> Any:
        if hasattr(self, "training"):
            return self._unprepared(create)  # A callback asks. It gets all the data.
        fit, args, loader = self._fit, self._trainer.args, self._unprepared(create)
        source = self._source(loader, "training")
        seed = args.seed if args.data_seed is None else args.data_seed
        if type(sampler := source.sampler) is RandomSampler:
            # As accelerate would, so that the order is that of the plain Trainer.
            options = sampler.data_source, sampler.replacement, sampler.num_samples
            shuffled = SeedableRandomSampler(*options, data_seed=seed)
            source = dataclasses.replace(source, sampler=shuffled)
        sharded = fit.run.training_loader(source, seed, [self._trainer.model])
        fit.places = fit.places or [Place()]
        self.training = TrainingFeed(loader, sharded, fit.places[0], fit.comm, lambda: None)
        return self.training

    def _for_evaluation(self, create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        fit, loader = self._fit, self._unprepared(create, *args, **kwargs)
        source, comm = self._source(loader, "validation"), fit.comm.at("the loaders")
        # The trainer gathers after each batch, so a rank with no share needs a padding batch.
        splitter = BatchSplitter(comm.rank, comm.size)
        sharded = ShardedLoader(source, comm, True, fit.spec.settings.data_seed, 1, splitter)
        fit.run.loaders.add(sharded)
        return EvaluationFeed(loader, sharded)

    def _unprepared(self, create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with replaced(self._trainer.accelerator, "prepare_data_loader", lambda given, **_: given):
            return create(*args, **kwargs)

    def _source(self, loader: Any, role: str) -> Source:
        if hasattr(loader, "base_dataloader"):
            raise SettingsError(
                f"The {role} loader was prepared by accelerate outside the Trainer's own method "
                "for it. Return a plain DataLoader: the trial cuts it among the ranks."
            )
        source, comm = source_of(loader, role), self._fit.comm
        ranks = 1 if splits_batches(self._trainer) else comm.size
        batches = source.batch_sampler
        options = dict(source.process_options)
        options["pin_memory"] &= comm.device.type != "cpu"
        return dataclasses.replace(
            source,
            batch_size=source.batch_size and source.batch_size * ranks,
            batch_sampler=_Joined(batches, ranks) if batches is not None and ranks > 1 else batches,
            process_options=options,
        )

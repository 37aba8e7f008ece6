"""`TrialContext`: the `trial` that a training function is given."""

import dataclasses
import os
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, Self, TypeVar, overload

import torch
from torch.utils.data import DataLoader

from tune_sgd.data.cache import WarmCache
from tune_sgd.data.ray_rows import RayRows
from tune_sgd.distributed.communicator import Communicator
from tune_sgd.distributed.rendezvous import select_device
from tune_sgd.errors import warn
from tune_sgd.runners.function.cached import call_cached
from tune_sgd.runners.function.joins import FunctionJoins
from tune_sgd.runners.function.loaders import (
    EvaluationLoader,
    TrainingLoader,
    as_loader,
    check_options,
)
from tune_sgd.runners.function.loop import FunctionLoop, Hooks
from tune_sgd.settings.checks import count_from_zero
from tune_sgd.settings.groups import DataSettings
from tune_sgd.settings.spec import TrialInfo
from tune_sgd.training.gradients import as_weight
from tune_sgd.training.lockstep_run import LockstepRun
from tune_sgd.training.results import ResultBuilder
from tune_sgd.training.user_code import mistake, user_line
from tune_sgd.utils import rehearsal
from tune_sgd.utils.metrics import plain
from tune_sgd.utils.seeding import seed_all

_T = TypeVar("_T")


class TrialContext:
    """What `train(config, trial)` is given on each rank.

    Build one yourself to run the function in this process, with no Ray and no checkpoints. With a
    trial's `seed`, it learns what that trial does on one worker.

    Args:
        seed: Seeds the global generators at once, and then each step. By default it is drawn.
        use_gpu: Trains on the first GPU.
        folder: The value of `trial.folder`.

    Example:
        >>> import torch, tune_sgd
        >>> def train(config, trial):
        ...     model = torch.nn.Linear(4, 1)
        ...     optimizer = torch.optim.SGD(model.parameters(), config["lr"])
        ...     loader = torch.utils.data.DataLoader(torch.randn(96, 4), batch_size=32)
        ...     model, optimizer, loader = trial.prepare(model, optimizer, loader)
        ...     for epoch in trial.epochs(2):
        ...         for batch in loader:
        ...             optimizer.zero_grad()
        ...             model(batch).square().mean().backward()
        ...             optimizer.step()
        ...         print(epoch, trial.global_step)
        >>> train({"lr": 0.1}, tune_sgd.TrialContext(seed=0))
        0 3
        1 6
    """

    def __init__(
        self,
        seed: int | None = None,
        *,
        use_gpu: bool = False,
        folder: str | os.PathLike[str] = ".",
    ) -> None:
        seed = random.getrandbits(31) if seed is None else count_from_zero("seed", seed)
        device = select_device(0 if use_gpu else None)
        alone = Communicator(0, 1, device, "gloo")
        run = LockstepRun(alone, seed, ({}, []), ResultBuilder(TrialInfo(), alone.rank))
        self._begin(FunctionLoop(run, DataSettings(), Hooks()), WarmCache(), folder)

    @classmethod
    def _of(cls, loop: FunctionLoop, cache: WarmCache, folder: str) -> Self:
        trial = cls.__new__(cls)
        trial._begin(loop, cache, folder)
        return trial

    def _begin(self, loop: FunctionLoop, cache: WarmCache, folder: str | os.PathLike[str]) -> None:
        self._loop = loop
        self._cache = cache
        self._folder = Path(folder).absolute()
        self._prepared = loop.prepared
        self._comm = loop.prepared.comm
        self._joins = FunctionJoins(loop)
        self._loader: TrainingLoader | None = None
        #: The dataset of the first evaluation loader.
        self._validation: Any = None
        seed_all(loop.prepared.state.seed)

    @property
    def device(self) -> torch.device:
        """Where prepared modules and batches are."""
        return self._comm.device

    @property
    def world_rank(self) -> int:
        """This replica's rank. Every rank runs every line, so print and write on rank 0."""
        return self._comm.rank

    @property
    def world_size(self) -> int:
        """The number of replicas."""
        self._loop.has_read_ranks = True
        return self._comm.size

    @property
    def epoch(self) -> int:
        """The epochs completed. A resumed trial has its checkpoint's once the loop has begun."""
        return self._prepared.state.position.epoch

    @property
    def global_step(self) -> int:
        """The steps completed: those of `steps`, or the training batches of `epochs`."""
        return self._prepared.state.position.global_step

    @property
    def checking(self) -> bool:
        """Whether this is one of the check's rehearsals, whose results are thrown away."""
        return rehearsal.running is not None

    @property
    def folder(self) -> Path:
        """The trial's own folder, for the function's files."""
        self._folder.mkdir(parents=True, exist_ok=True)
        return self._folder

    @property
    def state(self) -> dict[str, Any]:
        """Plain values and tensors that are checkpointed, such as the best loss so far."""
        return self._prepared.values

    def prepare(self, *objects: Any, **loader_options: Any) -> Any:
        """Takes the modules, optimizers, schedulers and training loader, and returns them in order.

        A module moves to the device. The loader's batch is the global batch, and is cut among the
        ranks. Any other object with `state_dict` and `load_state_dict` is checkpointed whole.
        Call it on every rank, before the loop. One object comes back alone, not in a tuple.

        A `ray.data.Dataset` comes back as a loader. It needs the keyword `batch_size`, and may have
        `collate_fn`, `shuffle` and `drop_last`.
        """
        if self._loop.unit is not None:
            raise mistake(
                "prepare comes after trial.epochs or trial.steps, which restore only what was "
                "prepared before them. Move it above the loop."
            )
        check_options(objects, loader_options)
        returned = [self._prepare_one(as_loader(each, loader_options)) for each in objects]
        return returned[0] if len(returned) == 1 else tuple(returned)

    def prepare_eval(self, loader: Any, **loader_options: Any) -> Any:
        """Takes a validation or test loader. Every rank must read it, and gets all its batches.

        Under `shard_validation` it is cut among the ranks, and `len(loader)` and
        `len(loader.dataset)` are this rank's. A `ray.data.Dataset` takes keywords as in `prepare`.
        """
        check_options([loader], loader_options)
        loader = as_loader(loader, loader_options)
        if isinstance(loader, EvaluationLoader):
            return loader
        loader = loader._original if isinstance(loader, TrainingLoader) else loader
        if not isinstance(loader, DataLoader):
            raise mistake(f"prepare_eval takes one DataLoader, but got a {type(loader).__name__}.")
        settings = self._loop.settings
        dataset = loader.dataset.original if isinstance(loader.dataset, RayRows) else loader.dataset
        self._validation = dataset if self._validation is None else self._validation
        if dataset is not self._validation and settings.validation_samples is not None:
            # A test score must not be cut short.
            settings = dataclasses.replace(settings, validation_samples=None)
            if not self.world_rank:
                warn(f"At {user_line()}: validation_samples applies to the first loader only.")
        return EvaluationLoader(loader, self._loop, settings, self._joins.splits_validation)

    def prepare_inference(self, *modules: torch.nn.Module) -> Any:
        """Names what `best_model` and `load_model` give, if not the trained modules.

        Call it before the loop, as in `trial.prepare_inference(ema.module)`. It returns them, and
        prepares those that are not part of a prepared module.
        """
        if not modules or not all(isinstance(each, torch.nn.Module) for each in modules):
            raise mistake("prepare_inference takes modules, each as an argument of its own.")
        known = set(torch.nn.ModuleList(self._prepared.strategy.models).modules())
        self.prepare(*(each for each in modules if each not in known))
        self._prepared.inference += modules
        return modules[0] if len(modules) == 1 else modules

    def epochs(self, n: int | None = None) -> Iterator[int]:
        """Restores the checkpoint, if any, and yields the epochs below `n` that are left.

        Without `n` it goes on until Tune stops the trial, or the function leaves the loop.
        """
        self._claim_loop("epoch", n)
        return self._loop.epochs()

    @overload
    def steps(self, n: int | None = None) -> Iterator[int]: ...
    @overload
    def steps(self, n: int | None = None, loader: Any = ...) -> Iterator[tuple[int, Any]]: ...
    def steps(self, n: int | None = None, loader: Any = None) -> Iterator[Any]:
        """As `epochs`, for a loop counted in steps. With a `loader` it yields `(step, batch)`."""
        if not isinstance(loader, DataLoader | TrainingLoader | None):
            raise mistake(f"steps cycles a training DataLoader, not a {type(loader).__name__}.")
        if self._loop.unit is None:
            self.prepare(loader)
        self._claim_loop("global_step", n)
        return self._loop.steps(cycles=loader is not None)

    def report(self, metrics: Mapping[str, Any] | None = None, /, **more: Any) -> dict[str, Any]:
        """Records metrics for the next result, and returns them averaged over the ranks.

        Call it on every rank, with the same keys. A number from a rank's own part of the data,
        as in training, must be a mean.
        """
        if not isinstance(metrics, Mapping | None) or not (named := {**(metrics or {}), **more}):
            raise mistake("report takes metrics by name, as in trial.report(val_loss=0.3).")
        if self._loop.unit is None and named.keys() & self._loop.reports.pending.keys():
            raise mistake(
                "The same metric is reported again outside the trial's loop, so only the last "
                "would reach Tune. Write `for epoch in trial.epochs(n)` in place of range."
            )
        if rehearsal.running is not None:
            rehearsal.running.lines |= dict.fromkeys(named, user_line())
        reduced = self._loop.reports.add(named, self._loop.gradients.is_weighted)
        state = self._prepared.state
        state.scored.note_metrics(plain(named), state.results.required)
        return reduced

    def cached(self, fn: Callable[..., _T], /, *args: Any, **kwargs: Any) -> _T:
        """`fn(*args, **kwargs)` under `data_seed`, which a warm replica keeps for equal arguments.

        Call it on every rank. Each machine's first rank runs `fn` before the others do.
        """
        seed = self._loop.settings.data_seed
        comm = self._comm.at("cached()")
        return call_cached(self._cache, fn, args, kwargs, seed, comm)  # type: ignore[no-any-return]

    def loss_weight(self, n: float | torch.Tensor | Literal["sum"]) -> None:
        """Says what the next `backward()`'s loss is a mean over, if not this batch's samples.

        Call it on every rank. "sum" is for a loss that is summed over the batch. Inside an
        evaluation loop, it says what the batch counts for in the next report, such as its tokens.
        """
        if (weight := as_weight(n)) is None:
            raise mistake(f"loss_weight takes one number, 0 or more, or 'sum', but got {n!r}.")
        if not self._loop.is_evaluating:
            self._loop.gradients.declared = weight
        elif weight != "sum":
            counts = self._loop.reports.counts
            counts.declared = (counts.declared or 0) + weight

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Inside it, `backward()` leaves the averaging to the next one outside it."""
        gradients = self._loop.gradients
        outer = gradients.no_sync
        gradients.no_sync = True
        try:
            yield
        finally:
            gradients.no_sync = outer

    def gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """All ranks' rows, joined in the order of the ranks. Their numbers may differ.

        It passes the gradient, so every rank can compute a loss over the whole batch from them.
        Rows from an evaluation loader that every rank has read whole come back once.
        """
        if not isinstance(tensor, torch.Tensor):
            raise mistake(f"gather takes a tensor, but got a {type(tensor).__name__}.")
        return self._joins.gather(tensor)

    def _prepare_one(self, thing: Any) -> Any:
        if thing is not None and thing is self._loader:
            return thing
        self._prepared.add(thing)
        if isinstance(thing, torch.nn.Module):
            self._cache.unshare(thing)
        if not isinstance(thing, DataLoader):
            return thing
        if self._loader is None:
            self._loader = TrainingLoader(thing, self._loop)
        return self._loader

    def _claim_loop(self, unit: Literal["epoch", "global_step"], n: int | None) -> None:
        if self._loop.unit is not None:
            raise mistake(
                "A trial has one loop, but this is a second call of trial.epochs or trial.steps. "
                "Make one loop of them, and branch on the epoch or step inside it."
            )
        self._loop.limit = None if n is None else count_from_zero("n", n)
        self._loop.unit = unit

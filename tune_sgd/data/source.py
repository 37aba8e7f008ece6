"""Reading the user's Dataset, IterableDataset or DataLoader into one form, and checking it."""

import ctypes
import signal
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    default_collate,
    default_convert,
    get_worker_info,
)

from tune_sgd.data.pickling import Pickled, PicklesByValue
from tune_sgd.data.ray_rows import RayRows, is_ray_dataset
from tune_sgd.data.shared_memory import use_nameless_blocks
from tune_sgd.data.splitting import even_parts
from tune_sgd.errors import SettingsError
from tune_sgd.settings.groups import DEFAULT_BATCH_SIZE, DataSettings

_PROCESS_OPTIONS = (
    *("num_workers", "pin_memory", "timeout", "worker_init_fn", "multiprocessing_context"),
    *("prefetch_factor", "persistent_workers"),
)
_ORDER_OPTIONS = ("shuffle", "sampler", "batch_sampler", "drop_last", "generator")
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True, kw_only=True)
class Source:
    """A dataset, and the options that say how to order, batch and load it."""

    #: "training", "validation", "test" or "prediction".
    role: str
    dataset: Any
    #: The samples in a batch before it is cut. None if the batch sampler or the dataset decides.
    batch_size: int | None
    shuffle: bool
    sampler: Any
    batch_sampler: Any
    drop_last: bool
    collate: Callable[[Any], Any]
    process_options: Mapping[str, Any]
    #: How many of an epoch's first samples are read. None reads all.
    limit: int | None = None
    #: Whether a rehearsal has set that limit.
    is_cut_short: bool = False

    @property
    def is_iterable(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    @property
    def is_prebatched(self) -> bool:
        """Whether each item of the dataset is a whole batch."""
        return self.batch_size is None and self.batch_sampler is None

    @property
    def subprocesses(self) -> int:
        return int(self.process_options.get("num_workers", 0))

    @property
    def needs_loader(self) -> bool:
        return bool(self.subprocesses or self.process_options.get("pin_memory"))

    def loader(self, dataset: Any, **keywords: Any) -> DataLoader[Any]:
        """A DataLoader with the user's subprocess options, for a `dataset` of finished batches."""
        options = {**self.process_options, **keywords}
        options["worker_init_fn"] = _WorkerStart(options.get("worker_init_fn"))
        return DataLoader(dataset, batch_size=None, collate_fn=_to_send, **options)


def describe(
    data: Any,
    role: str,
    settings: DataSettings,
    loader_config: Mapping[str, Any],
    rank: int,
    ranks: int,
) -> Source:
    """The `Source` of the user's `data`. `settings.batch_size` is the global batch, if any."""
    training = role == "training"
    if not training:
        loader_config = {k: v for k, v in loader_config.items() if k not in _ORDER_OPTIONS}
    is_loader = isinstance(data, DataLoader)
    dataset = data.dataset if is_loader else data
    options: dict[str, Any] = _options_of(data, role) if is_loader else {"shuffle": training}
    if is_ray_dataset(dataset):
        dataset = RayRows(dataset)
    if isinstance(dataset, RayRows):
        options["shuffle"] = training and dataset.shuffles
    if loader_config.keys() & {"shuffle", "sampler", "batch_sampler"}:
        options.update(shuffle=False, sampler=None, batch_sampler=None)
    options.update(loader_config)
    batch_sampler = options.get("batch_sampler")

    batch_size = settings.batch_size if training or not is_loader else None
    if batch_sampler is not None or (is_loader and options["batch_size"] is None):
        if batch_size is not None:
            raise SettingsError(
                f"batch_size={batch_size} cannot take effect: the {role} loader's batch sampler "
                "or dataset forms the batches. Leave it out, and let data_creator read a "
                "hyperparameter of another name."
            )
    elif batch_size is None and is_loader:
        batch_size = options["batch_size"]
    else:
        batch_size = batch_size or DEFAULT_BATCH_SIZE
        if not settings.shard_data:
            batch_size = _per_rank(batch_size, rank, ranks, training)

    limit = None if training else settings.validation_samples
    if limit is not None:
        options["drop_last"] = False
        if not settings.shard_data:
            limit = len(even_parts(limit, ranks)[rank])
        is_stream = isinstance(dataset, IterableDataset) or not (batch_size or batch_sampler)
        if is_stream and options.get("num_workers"):
            # Several subprocesses interleave by the batch, so its size would change the order.
            options["num_workers"] = 1

    prebatched = batch_size is None and batch_sampler is None
    source = Source(
        role=role,
        limit=limit,
        dataset=dataset,
        batch_size=batch_size,
        shuffle=bool(options.get("shuffle")),
        sampler=options.get("sampler"),
        batch_sampler=batch_sampler,
        drop_last=bool(options.get("drop_last")),
        collate=options.get("collate_fn") or (default_convert if prebatched else default_collate),
        process_options={name: options[name] for name in _PROCESS_OPTIONS if name in options},
    )
    _check(source, settings, loader_config)
    return source


def _options_of(loader: DataLoader[Any], role: str) -> dict[str, Any]:
    if type(loader).__iter__ is not DataLoader.__iter__:
        raise SettingsError(
            f"The {role} loader is a {type(loader).__name__} with its own __iter__, which cannot "
            "be cut among ranks. Move that work to a collate_fn, or wrap the loader in an "
            "IterableDataset and return DataLoader(that, batch_size=None)."
        )
    options = {name: getattr(loader, name) for name in _PROCESS_OPTIONS}
    options |= {name: getattr(loader, name) for name in ("batch_size", "drop_last", "collate_fn")}
    if not isinstance(loader.dataset, IterableDataset):
        has_own_batches = loader.batch_size is None and loader.batch_sampler is not None
        name = "batch_sampler" if has_own_batches else "sampler"
        options[name] = getattr(loader, name)
    return options


def _per_rank(batch_size: int, rank: int, ranks: int, training: bool) -> int:
    if training and batch_size < ranks:
        raise SettingsError(
            f"batch_size={batch_size} is below num_workers={ranks}, so with shard_data=False some "
            "ranks' data would never be read. Raise batch_size."
        )
    return max(1, len(even_parts(batch_size, ranks)[rank]))


def _check(source: Source, settings: DataSettings, loader_config: Mapping[str, Any]) -> None:
    batches = source.batch_sampler
    samplers = [source.sampler, batches, getattr(batches, "sampler", None)]
    asked = [name for name in ("shuffle", "sampler", "batch_sampler") if loader_config.get(name)]
    if isinstance(source.dataset, RayRows):
        if {*asked} - {"shuffle"} or source.subprocesses or source.is_prebatched:
            raise SettingsError(
                "A Ray Dataset is read by Ray's own tasks, so it takes no sampler and no loader "
                "subprocesses, and needs a batch_size. Move the work to its map_batches."
            )
    elif source.is_iterable and asked:
        raise SettingsError(
            f"dataloader_config has {asked[0]}, but an IterableDataset sets its own order. "
            "Remove it, and shuffle inside the dataset."
        )
    if len(asked) > 1:
        raise SettingsError(f"dataloader_config has both {asked[0]} and {asked[1]}. Keep one.")
    if settings.shard_data and any(isinstance(s, DistributedSampler) for s in samplers):
        raise SettingsError(
            f"The {source.role} loader has a DistributedSampler, so its batches would be cut "
            "among the ranks twice. Remove the sampler (best), or set shard_data=False."
        )
    if not source.is_iterable and not hasattr(source.dataset, "__len__") and not any(samplers):
        raise SettingsError(
            f"The {source.role} dataset, a {type(source.dataset).__name__}, has no __len__. Add "
            "one, or make it an IterableDataset."
        )
    may_be_empty = not settings.shard_data and source.role == "validation"
    is_sized = not source.is_iterable and hasattr(source.dataset, "__len__")
    if is_sized and not len(source.dataset) and not may_be_empty:
        raise SettingsError(
            f"The {source.role} dataset is empty. It must have at least one sample"
            + ("." if source.role == "training" else ", or be left out.")
        )


def _to_send(item: Any) -> Any:
    return item if get_worker_info() is None else Pickled(item)


@dataclass
class _WorkerStart(PicklesByValue):
    """The `worker_init_fn` of every loader subprocess. It calls the user's own at the end."""

    users_function: Callable[[int], None] | None

    def __call__(self, worker_id: int) -> None:
        use_nameless_blocks()
        if sys.platform == "linux" and dist.is_initialized() and dist.get_world_size() > 1:
            # A fork holds copies of the replica's sockets. If it outlived a killed replica, the
            # other ranks would not see them close.
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        worker: Any = get_worker_info()
        # The user's code expects its own dataset here, not the one that wraps it.
        object.__setattr__(worker, "dataset", worker.dataset.users_dataset)
        if self.users_function is not None:
            self.users_function(worker_id)

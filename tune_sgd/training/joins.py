"""Keeping code that joins the ranks from counting data twice which every rank has read whole."""

import functools
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal, Protocol

import torch.distributed as dist

from tune_sgd.data.batches import fingerprint
from tune_sgd.training.user_code import mistake
from tune_sgd.utils.wrapping import when_imported

#: What the running code works on: its rank's part of the data, or all of it. None if unknown.
Reading = Literal["part", "whole"] | None
_JOINING = ("allreduce", "allgather", "all_gather_single", "_allgather_base", "reduce", "gather")
WHOLE_SET = (
    "This joins the ranks by torch.distributed, but each has read the whole validation set, so "
    "samples may count several times. Set shard_validation=True to split that set, or False if "
    "this call is about something else."
)
_READ = "_tune_sgd_read"
_watched = threading.local()


class Reader(Protocol):
    """The loop that hands the user's code its batches."""

    def reading(self) -> Reading: ...

    def why_not_join(self) -> str | None:
        """The error for a sum or a gather of the user's at this point, such as `WHOLE_SET`."""

    def is_alike(self, value: Any) -> bool:
        """Collective. Whether all ranks pass the same value."""


@contextmanager
def watching_joins(reader: Reader) -> Iterator[None]:
    """For this thread. Only a replica among several enters it, so no user's process is patched."""
    _install()
    _watched.reader = reader
    try:
        yield
    finally:
        _watched.reader = None


def _reader() -> Reader | None:
    return getattr(_watched, "reader", None)


@functools.cache
def _install() -> None:
    for name in _JOINING:
        if hasattr(dist.ProcessGroup, name):
            setattr(dist.ProcessGroup, name, _guarded(getattr(dist.ProcessGroup, name)))
    # torchmetrics takes seconds to import, so it is left to the user's code to do that.
    when_imported("torchmetrics.metric", lambda module: _patch_metric(module.Metric))


def _guarded(collective: Any) -> Any:
    def guarded(*args: Any, **kwargs: Any) -> Any:
        reader = _reader()
        if reader is not None and (fault := reader.why_not_join()) and _is_users_call():
            raise mistake(fault)
        return collective(*args, **kwargs)

    return guarded


def _is_users_call() -> bool:
    frames = traceback.walk_stack(sys._getframe(2))
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    caller = next(name for name in modules if not name.startswith("torch.distributed"))
    return caller.partition(".")[0] not in ("tune_sgd", "torch", "torchmetrics")


@functools.cache
def _patch_metric(kind: Any) -> None:
    """A metric notes what it is updated with, and adds up the ranks only if that was split."""
    set_attribute = kind.__setattr__
    sync = kind.sync

    def noting_updates(metric: Any, name: str, value: Any) -> None:
        # Each instance has an `update` of its own, so that cannot be wrapped on the class.
        is_update = name == "_update_count" and value == vars(metric).get(name, 0) + 1
        if is_update and (reader := _reader()) is not None:
            vars(metric)[_READ] = reader.reading()
        set_attribute(metric, name, value)

    def sync_parts(metric: Any, *args: Any, **kwargs: Any) -> None:
        is_wanted = kwargs.get("should_sync", True) and not metric._is_synced
        if is_wanted and _is_whole(metric):
            # As torchmetrics leaves it, so that `unsync` works.
            metric._cache = {name: getattr(metric, name) for name in metric._defaults}
            metric._is_synced = True
        else:
            sync(metric, *args, **kwargs)

    kind.__setattr__ = noting_updates
    kind.sync = sync_parts


def _is_whole(metric: Any) -> bool:
    reader = _reader()
    read: Reading = vars(metric).get(_READ)
    if read == "whole" or reader is None or metric.process_group is not None:
        return read == "whole"
    # Parts can give equal counts by chance, so equal states decide only for data of the user's own.
    return reader.is_alike((read, fingerprint(metric.metric_state))) and read is None

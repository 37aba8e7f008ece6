"""`Lockstep`: a communicator that notices when the ranks' loops have parted ways."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
import torch.distributed as dist

from tune_sgd.distributed.communicator import Communicator, Tensors
from tune_sgd.distributed.packing import Packed
from tune_sgd.errors import SettingsError
from tune_sgd.training.user_code import user_line

_OFFER = "a call that is optional"


class Lockstep(Communicator):
    """Each `gather` also carries what the rank is doing, and its epoch and step.

    Every exchange of a loop begins with one, so ranks that disagree meet there, and do not hang.
    """

    def __init__(self, group: Communicator, moment: Callable[[], tuple[int, int]]) -> None:
        super().__init__(group.rank, group.size, group.device, group.backend)
        self.round_bytes = group.round_bytes
        #: None while there is no group, as when a stopped function unwinds. Nothing waits then.
        self.group: Communicator | None = group if group.size > 1 else None
        self._moment = moment
        self._what = "the start"

    def at(self, what: str) -> Self:
        """Names what the next collectives are for."""
        self._what = what
        return self

    def gather(self, value: Any) -> list[Any]:
        if self.group is None:
            return [value] * self.size
        own = self._what, *self._moment()
        places, values = zip(*self.group.gather((own, value)), strict=True)
        while any(what == _OFFER for what, *_ in places):
            places, values = zip(*self.group.gather((own, value)), strict=True)
        if places.count(own) < self.size:
            raise _parted(places, self.group.gather(user_line()))
        return list(values)

    def offer(self, value: Any) -> list[Any]:
        """As `gather`, for a call that not all ranks need make. None for each that does not."""
        own = _OFFER, *self._moment()
        while self.group is not None:
            ranks = self.group.gather((own, value))
            # A rank whose offer is from an earlier step has yet to come here.
            if not any(place[0] == _OFFER and place < own for place, _ in ranks):
                return [each if place == own else None for place, each in ranks]
        return [None] * self.size

    def scatter(self, values: Sequence[Any] | None) -> Any:
        return (values and values[0]) if self.group is None else self.group.scatter(values)

    def idle(self) -> None:
        if self.group is not None:
            self.group.idle()

    def broadcast(self, tensors: Sequence[torch.Tensor]) -> None:
        if self.group is not None:
            # Through `data`, so that a graph which has saved a buffer can still run backward.
            self.group.broadcast([tensor.data for tensor in tensors])

    def weighted_sum(self, flat: torch.Tensor, share: float) -> dist.Work | None:
        return None if self.group is None else self.group.weighted_sum(flat, share)

    def sum_parts(self, parts: Tensors, share: float, spare: Packed) -> Tensors:
        return parts if self.group is None else self.group.sum_parts(parts, share, spare)


def _parted(places: Sequence[tuple[str, int, int]], lines: Sequence[str]) -> SettingsError:
    other = next(rank for rank, place in enumerate(places) if place != places[0])
    where = [
        f"rank {rank} is at {what} in epoch {epoch}, step {step} ({lines[rank]})"
        for rank in (0, other)
        for what, epoch, step in [places[rank]]
    ]
    return SettingsError(
        f"The ranks have parted ways: {where[0]}, but {where[1]}. Every rank must call backward() "
        "and report(), and leave a loop, at the same points. Branch on what report() returns, and "
        "not on a rank's own values or on world_rank."
    )

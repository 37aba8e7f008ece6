"""What a session needs of its replicas, whether they are actors or the calling process."""

from __future__ import annotations

import abc
from typing import Any

from tune_sgd.files import SeenFile
from tune_sgd.settings import PoolSettings


class Pool(abc.ABC):
    settings: PoolSettings

    @abc.abstractmethod
    def form(self, grow: bool = True) -> bool:
        """Readies the replicas for a call. Returns whether they changed, and so lost their run.

        With `grow` false, a pool that went on without some replicas does not take them back yet.
        """

    @abc.abstractmethod
    def call(self, method: str, *args: Any) -> list[Any]:
        """Calls a method of `RankProcess` on every rank."""

    @abc.abstractmethod
    def progress(self) -> tuple[int, int | None] | None:
        """Rank 0's progress. Another thread may ask during a call."""

    @abc.abstractmethod
    def shutdown(self, force: bool = False) -> None: ...

    def configure(self, settings: PoolSettings) -> None:
        """Takes another trial's settings, for the same resources."""
        self.settings = settings

    def is_beside_caller(self, every_rank: bool) -> bool:
        """Whether rank 0, or every rank, is on this machine."""
        return True

    def sees(self, file: SeenFile) -> bool:
        return self.is_beside_caller(every_rank=True) and all(self.call("sees", file))

    def can_grow(self) -> bool:
        """Whether a missing replica is ready, so that `form` can take it in."""
        return False

    def expect_loss(self) -> None:  # noqa: B027
        """Lets the next `form` replace the replicas that are gone."""

    def salvage(self) -> bytes | None:
        """A checkpoint from one surviving rank, if one alone can make it."""
        return None

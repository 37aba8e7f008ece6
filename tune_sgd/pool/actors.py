"""A pool of replica actors in one torch.distributed group."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Sequence
from typing import Any

import ray
from ray.exceptions import RayError

from tune_sgd.errors import ReplicaError
from tune_sgd.parcel import Parcel
from tune_sgd.pool import seating, watch
from tune_sgd.pool.base import Pool
from tune_sgd.pool.member import Member
from tune_sgd.pool.placement import Slot
from tune_sgd.settings import PoolSettings

logger = logging.getLogger(__name__)

#: How long a recovery waits for room for a replacement, before it goes on without it.
ROOM_WAIT_S = 10.0
_CLOSE_S = 5.0


class ActorPool(Pool):
    """The actors start side by side as the pool is made. `form` waits for them."""

    def __init__(
        self, worker_class: str, settings: PoolSettings, hook: Parcel | None, slots: Sequence[Slot]
    ) -> None:
        self.settings = settings
        self._worker_class = worker_class
        self._hook = hook
        #: The replicas, by rank, and the actors that are not part of the group yet.
        self._ranks: list[Member] = []
        self._waiting: list[Member] = []
        self._formed = False
        #: The ranks that `form` cannot do without.
        self._needed = 0
        self._slots: list[Slot] = []
        self._lost = False
        self._said_fallback = False
        self.add(slots)

    def add(self, slots: Sequence[Slot]) -> None:
        self._waiting += [Member(slot, self.settings.resources) for slot in slots]
        self._slots += slots
        self._needed = len(self._slots)
        self._formed = False

    def expect_loss(self) -> None:
        self._lost = True
        self._break()

    def configure(self, settings: PoolSettings) -> None:
        old, self.settings = self.settings, settings
        if (old.backend, old.timeout_s) != (settings.backend, settings.timeout_s):
            self._formed = False

    def form(self, grow: bool = True) -> bool:
        if self._formed and not (grow and self.can_grow()):
            return False
        before = list(self._ranks)
        deadline = time.monotonic() + self.settings.start_timeout_s
        self._replace_lost()
        if grow:
            self._admit(deadline)
        self._join(deadline)
        self._formed = True
        self._needed = min(self.settings.min_workers or len(self._slots), len(self._slots))
        return self._ranks != before

    def call(self, method: str, *args: Any) -> list[Any]:
        if any(isinstance(arg, bytes) for arg in args):
            # One copy in the object store serves all ranks.
            args = tuple(ray.put(arg) if isinstance(arg, bytes) else arg for arg in args)
        refs = [member.send(method, *args) for member in self._ranks]
        timeout_s = self.settings.timeout_s
        return watch.collect(self._ranks, refs, self._break, timeout_s, f"timeout_s={timeout_s:g}")

    def progress(self) -> tuple[int, int | None] | None:
        try:
            return ray.get(self._ranks[0].probe("progress"), timeout=1)  # type: ignore[no-any-return]
        except (RayError, IndexError):
            return None

    def is_beside_caller(self, every_rank: bool) -> bool:
        here = ray.get_runtime_context().get_node_id()
        members = self._ranks if every_rank else self._ranks[:1]
        return all(member.host is not None and member.host.node_id == here for member in members)

    def can_grow(self) -> bool:
        self._renew_replacements()
        return bool(self._waiting) and bool(_ready([m.placed for m in self._waiting], 0))

    def salvage(self) -> bytes | None:
        for rank, member in enumerate(self._ranks):
            if self._has_left(member, watch.GRACE_S):
                try:
                    saved = ray.get(member.send("call", "save", None, rank))
                except RayError:
                    continue
                return saved if isinstance(saved, bytes) else None
        return None

    def shutdown(self, force: bool = False) -> None:
        ranks, members = self._ranks, self._ranks + self._waiting
        self._ranks, self._waiting = [], []
        if not ray.is_initialized():
            return
        try:
            if self._formed and not force:
                _ready([member.send("close") for member in ranks], _CLOSE_S)
        finally:
            for member in members:
                member.kill()

    def _break(self) -> None:
        """Has each rank leave the group as soon as its call returns, which unblocks its peers."""
        self._formed = False
        for member in self._ranks:
            member.left = member.left or member.send("leave")

    def _has_left(self, member: Member, wait_s: float) -> bool:
        try:
            return member.left is None or ray.get(member.left, timeout=wait_s) is None
        except RayError:
            return False

    def _replace_lost(self) -> None:
        """Replaces the dead, and with them any rank that they leave blocked."""
        # After a mere error, a rank may still be busy with work that needs no peer.
        wait_s = watch.GRACE_S if self._lost else self.settings.timeout_s
        _ready([member.left for member in self._ranks if member.left is not None], wait_s)
        gone = [member for member in self._ranks if not self._has_left(member, 0)]
        if gone and not self._lost:
            raise watch.lost(self._ranks.index(gone[0]), gone[0], "was lost after the last error.")
        for member in gone:
            member.kill()
            self._ranks.remove(member)
            self._start_replacement(member)

    def _start_replacement(self, lost: Member) -> None:
        self._waiting.append(Member(lost.slot, self.settings.resources, replaces=True))

    def _renew_replacements(self) -> bool:
        """Ray may send a replacement to the lost machine, before it knows that one to be dead."""
        failed = [member for member in self._waiting if member.replaces and member.never_ran()]
        for member in failed:
            self._waiting.remove(member)
            self._start_replacement(member)
        return bool(failed)

    def _admit(self, deadline: float) -> None:
        """Takes in the actors that have found room. Waits for as many as the pool needs."""
        missing = self._needed - len(self._ranks)
        while True:
            placed = [member.placed for member in self._waiting]
            if self._lost:
                _ready(placed, min(ROOM_WAIT_S, self.settings.start_timeout_s))
            if missing > 0 and len(_ready(placed, 0)) < missing:
                self._await_room(placed, missing, deadline)
            ready = _ready(placed, 0)
            if time.monotonic() > deadline or not self._renew_replacements():
                break
        self._lost = False
        arrived = [member for member in self._waiting if member.placed in ready]
        self._waiting = [member for member in self._waiting if member not in arrived]
        # By slot, so that a replacement takes the rank of the replica that it replaces.
        self._ranks = sorted(self._ranks + arrived, key=lambda m: self._slots.index(m.slot))

    def _await_room(self, placed: list[ray.ObjectRef[Any]], missing: int, deadline: float) -> None:
        def arrived_by(moment: float) -> bool:
            wait_s = max(0.0, min(moment, deadline) - time.monotonic())
            return len(ray.wait(placed, num_returns=missing, timeout=wait_s)[0]) >= missing

        if arrived_by(time.monotonic() + 2 * ROOM_WAIT_S):
            return
        wanted = f"{missing} replicas of {self.settings.resources}"
        logger.warning("Waiting for room for %s. Ray has free: %s.", wanted, _free())
        if not arrived_by(deadline):
            raise ReplicaError(
                f"No room was found for {wanted} within start_timeout_s="
                f"{self.settings.start_timeout_s:g}. Ray has free: {_free()}. Shut down what holds "
                "the resources, ask for less, or let a recovery go on with fewer by min_workers."
            )

    def _join(self, deadline: float) -> None:
        settings, ranks = self.settings, self._ranks

        def gather(refs: list[ray.ObjectRef[Any]], members: list[Member] = ranks) -> list[Any]:
            limit = f"start_timeout_s={settings.start_timeout_s:g}"
            return watch.collect(members, refs, self._break, math.inf, limit, deadline)

        for member in ranks:
            member.left = None
        hosts = gather([member.placed for member in ranks])
        threads = max(1, int(settings.resources.get("CPU", 0)))
        starts = []
        for member, host in zip(ranks, hosts, strict=True):
            if member.gpus is None:
                member.host, member.gpus = host, seating.visible_gpus(host, hosts)
                starts.append(
                    member.send("start", self._worker_class, self._hook, member.gpus, threads)
                )
            else:
                starts.append(member.send("leave"))
        seats = seating.seats(settings, hosts, [member.gpus or [] for member in ranks])
        gather(starts)
        listening = ranks[0].send("listen", seats[0].address, settings.start_timeout_s)
        (port,) = gather([listening], ranks[:1])
        joins = [m.send("join", seat.at_port(port)) for m, seat in zip(ranks, seats, strict=True)]
        fallback = gather(joins)[0]
        if fallback and not self._said_fallback:
            self._said_fallback = True
            logger.warning("Exchanging gradients by gloo, which is slower: %s", fallback)


def make_pool(
    worker_class: str, settings: PoolSettings, hook: Parcel | None, slots: Sequence[Slot]
) -> Pool:
    if slots:
        return ActorPool(worker_class, settings, hook, slots)
    # Only now, since it imports torch.
    from tune_sgd.pool.local import LocalPool

    return LocalPool(worker_class, settings, hook)


def _ready(refs: list[ray.ObjectRef[Any]], wait_s: float) -> list[ray.ObjectRef[Any]]:
    return ray.wait(refs, num_returns=len(refs), timeout=wait_s)[0] if refs else []


def _free() -> dict[str, float]:
    free = ray.available_resources()
    return {name: free.get(name, 0.0) for name in ("CPU", "GPU")}

"""`Pool`: a launcher's replicas as one torch.distributed group, formed anew after a fault."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from tune_sgd.distributed.rank_info import RankInfo
from tune_sgd.errors import ReplicaError
from tune_sgd.pool.calls import record
from tune_sgd.pool.failure import Failure
from tune_sgd.pool.launchers.base import Launcher, ReplicaHandle, Reply
from tune_sgd.pool.ranks import Locations, ReplicaLocation, assign_ranks, visible_gpus
from tune_sgd.pool.replica import Replica
from tune_sgd.pool.watch import GRACE_S, Watch, lost
from tune_sgd.settings.groups import PoolSettings
from tune_sgd.settings.spec import RunSpec
from tune_sgd.utils.files import SeenFile

logger = logging.getLogger(__name__)

#: How long a recovery waits for room for a replacement, before it goes on without it.
ROOM_WAIT_S = 10.0
_CLOSE_S = 5.0
_T = TypeVar("_T")


def may_grow(spec: RunSpec[Any]) -> bool:
    return (getattr(spec.settings, "max_workers", None) or 0) > max(1, spec.pool.num_workers)


class Pool:
    """Launches its replicas side by side as it is made. `form` waits for them."""

    def __init__(self, launcher: Launcher, spec: RunSpec[Any]) -> None:
        self.settings = launcher.settings
        if not self.settings.num_workers:
            # Only now, since it imports torch.
            from tune_sgd.pool.launchers.in_process import InProcessLauncher

            launcher = InProcessLauncher(self.settings)
        self.launcher = launcher
        self._runner = spec.settings.runner
        self._trains_in_replica = spec.settings.trains_in_replica
        self._hook = spec.initialization_hook
        self.may_grow = may_grow(spec)
        # A hook may set variables that torch reads as it is imported.
        launcher.needs_new_processes = self._hook is not None
        #: The replicas, by rank, and those that are not part of the group yet.
        self._ranks: list[ReplicaHandle] = []
        self._waiting: list[ReplicaHandle] = []
        self._slots = 0
        self._lost = False
        self._said_fallback = False
        self._is_on_nccl = False
        #: About how long a replica takes to start.
        self.start_s = 0.0
        self.grow_to(max(1, self.settings.num_workers))

    @property
    def size(self) -> int:
        return len(self._ranks)

    @property
    def borrowed(self) -> int:
        """How many of the ranks run outside the reservation."""
        return sum(handle.is_borrowed for handle in self._ranks)

    @property
    def is_whole(self) -> bool:
        """Whether every reserved replica is in the group."""
        return self.size - self.borrowed == self._slots

    def grow_to(self, count: int) -> None:
        self._waiting += self.launcher.launch(range(self._slots, count))
        self._slots = count
        #: The number of ranks that `form` cannot do without.
        self._needed = count
        self._formed = False

    def start_outside(self, handle: ReplicaHandle) -> Reply:
        """Has a borrowed replica do its imports while the group works on."""
        others = [each.location for each in self._ranks if each.location]
        return handle.call(lambda r: r.start_beside(self._runner, self._hook, others, self._cpus))

    def take_in(self, borrowed: list[ReplicaHandle]) -> None:
        """Makes started replicas the last ranks of the next group."""
        self._ranks += borrowed
        self._formed = False

    def let_go(self, keep: int) -> list[ReplicaHandle]:
        """Removes and returns all but `keep` borrowed replicas. Removing any ends the run."""
        leaving = [handle for handle in self._ranks if handle.is_borrowed][keep:]
        if leaving:
            for handle in self._ranks:
                handle.call(lambda replica: replica.end_run())
            self._break()
            # NCCL leaves a group only together.
            self._ready([handle.left for handle in self._ranks], GRACE_S)
            self._ranks = [handle for handle in self._ranks if handle not in leaving]
        return leaving

    @contextlib.contextmanager
    def first_rank_alone(self) -> Iterator[None]:
        """Inside it, the pool is its first rank, in a group of one. The others wait."""
        others = self._ranks[1:]
        if others:
            self._break()
            self._ready([handle.left for handle in self._ranks], GRACE_S)
            del self._ranks[1:]
        try:
            yield
        finally:
            self._ranks += others
            if others:
                self._break()

    def configure(self, settings: PoolSettings) -> None:
        """Takes another trial's settings, for the same resources."""
        old = self.settings
        self._formed &= (old.backend, old.timeout_s) == (settings.backend, settings.timeout_s)
        self.settings = settings

    def expect_loss(self) -> None:
        """Lets the next `form` replace the replicas that are gone."""
        self._lost = True
        self._break()

    def end_runs(self) -> None:
        """Frees the runs' memory without waiting. Ranks that are gone or blocked get replaced."""
        self.expect_loss()
        for handle in self._ranks:
            handle.call(lambda replica: replica.end_run())

    def form(self, grow: bool = True) -> bool:
        """Readies the replicas for a call. Returns whether they changed, and so lost their run.

        With `grow` false, a pool that went on without some replicas does not take them back yet.
        """
        if self._formed and not (grow and self.can_grow()):
            return False
        before = list(self._ranks)
        deadline = time.monotonic() + self.settings.start_timeout_s
        self._replace_lost()
        if grow:
            self._admit(deadline)
        self._join(deadline)
        self._formed = True
        self._needed = min(self.settings.min_workers or self._slots, self._slots)
        return self._ranks != before

    def call(self, call: Callable[[Replica], _T]) -> list[_T]:
        """Makes a call on every rank, such as `lambda replica: replica.sees(file)`."""
        shared = self.launcher.share(record(call))
        timeout_s = self.settings.timeout_s
        watch = Watch(self.launcher, self._ranks, self._break, f"timeout_s={timeout_s:g}")
        replies = [handle.send(shared) for handle in self._ranks]
        return watch.collect(replies, patience_s=timeout_s, has_watchdog=self._is_on_nccl)

    def progress(self) -> tuple[int, int | None] | None:
        """Rank 0's batches done and due. Another thread may ask during a call."""
        for handle in self._ranks[:1]:
            answer = self.launcher.answer(
                handle.probe(record(lambda replica: replica.progress())), 1
            )
            return answer if isinstance(answer, tuple) else None
        return None

    def is_beside_caller(self, every_rank: bool) -> bool:
        """Whether rank 0, or every rank, is on this machine."""
        here = self.launcher.own_node()
        handles = self._ranks if every_rank else self._ranks[:1]
        return all(each.location and each.location.node_id == here for each in handles)

    def sees(self, file: SeenFile) -> bool:
        return self.is_beside_caller(every_rank=True) and all(self.call(lambda r: r.sees(file)))

    def can_grow(self) -> bool:
        """Whether a missing replica is ready, so that `form` can take it in."""
        self._renew_replacements()
        return bool(self._ready([handle.placed for handle in self._waiting], 0))

    def salvage(self) -> bytes | None:
        """A checkpoint from one surviving rank, if one alone can make it."""
        for rank, handle in enumerate(self._ranks):
            if self._has_left(handle, GRACE_S):
                reply = handle.call(lambda replica: replica.runner.save(None, rank))  # noqa: B023
                saved = self.launcher.answer(reply, self.settings.timeout_s)
                if not isinstance(saved, Failure) or saved.kind != "lost":
                    return saved if isinstance(saved, bytes) else None
        return None

    def shutdown(self, force: bool = False) -> None:
        ranks = self._ranks
        handles = ranks + self._waiting
        self._ranks = []
        self._waiting = []
        try:
            if self._formed and not force and self.launcher.is_running:
                self._ready([each.call(lambda r: r.close()) for each in ranks], _CLOSE_S)
        finally:
            for handle in handles if self.launcher.is_running else ():
                handle.kill()
            self.launcher.release()

    @property
    def _cpus(self) -> int:
        return max(1, int(self.settings.resources.get("CPU", 0)))

    def _ready(self, replies: Sequence[Reply], wait_s: float) -> list[Reply]:
        return self.launcher.wait(replies, len(replies), wait_s)

    def _break(self) -> None:
        """Has each rank leave the group as soon as its call returns, which unblocks its peers."""
        self._formed = False
        for handle in self._ranks:
            handle.left = handle.left or handle.call(lambda replica: replica.leave())

    def _has_left(self, handle: ReplicaHandle, wait_s: float) -> bool:
        return handle.left is None or self.launcher.answer(handle.left, wait_s) is None

    def _replace_lost(self) -> None:
        """Replaces the replicas that died, and any that are still blocked waiting for them."""
        # After a mere error, a rank may still be busy with work that needs no peer.
        wait_s = GRACE_S if self._lost else self.settings.timeout_s
        self._ready([handle.left for handle in self._ranks if handle.left is not None], wait_s)
        gone = [handle for handle in self._ranks if not self._has_left(handle, 0)]
        if gone and not self._lost:
            raise lost(self._ranks.index(gone[0]), gone[0], "was lost after the last error.")
        for handle in gone:
            handle.kill()
            self._ranks.remove(handle)
            if not handle.is_borrowed:
                self._start_replacement(handle.slot)

    def _start_replacement(self, slot: int) -> None:
        self._waiting += self.launcher.launch(range(slot, slot + 1))
        self._waiting[-1].is_replacement = True

    def _renew_replacements(self) -> bool:
        """Ray may send a replacement to the lost machine, before it knows that one to be dead."""
        answers = {h: self.launcher.answer(h.placed, 0) for h in self._waiting if h.is_replacement}
        failed = [h for h, a in answers.items() if isinstance(a, Failure) and a.kind != "timeout"]
        for handle in failed:
            self._waiting.remove(handle)
            self._start_replacement(handle.slot)
        return bool(failed)

    def _admit(self, deadline: float) -> None:
        """Takes in the replicas that have found room. Waits for as many as the pool needs."""
        missing = self._needed - len(self._ranks)
        while True:
            placed = [handle.placed for handle in self._waiting]
            if self._lost:
                self._ready(placed, min(ROOM_WAIT_S, self.settings.start_timeout_s))
            if missing > 0:
                self._await_room(placed, missing, deadline)
            ready = self._ready(placed, 0)
            if time.monotonic() > deadline or not self._renew_replacements():
                break
        self._lost = False
        arrived = [handle for handle in self._waiting if handle.placed in ready]
        self._waiting = [handle for handle in self._waiting if handle not in arrived]
        # By slot, so that a replacement takes the rank of the replica that it replaces.
        self._ranks = sorted(self._ranks + arrived, key=lambda handle: handle.slot)

    def _await_room(self, placed: list[Reply], missing: int, deadline: float) -> None:
        def arrived_by(moment: float) -> bool:
            wait_s = min(moment, deadline) - time.monotonic()
            return len(self.launcher.wait(placed, missing, wait_s)) >= missing

        if arrived_by(time.monotonic() + 2 * ROOM_WAIT_S):
            return
        wanted = f"{missing} replicas of {self.settings.resources}"
        logger.warning("Waiting for room for %s. %s.", wanted, self.launcher.describe_room())
        if not arrived_by(deadline):
            raise ReplicaError(
                f"No room was found for {wanted} within start_timeout_s="
                f"{self.settings.start_timeout_s:g}. {self.launcher.describe_room()}. Shut down "
                "what holds the resources, ask for less, or let a recovery go on with fewer by "
                "min_workers."
            )

    def _join(self, deadline: float) -> None:
        """Starts the replicas that are new, and has all ranks join one new group."""
        ranks = self._ranks
        timeout_s = self.settings.start_timeout_s
        watch = Watch(self.launcher, ranks, self._break, f"start_timeout_s={timeout_s:g}", deadline)
        for handle in ranks:
            handle.left = None
        locations = watch.collect([handle.placed for handle in ranks])
        starts = [self._start(*each, locations) for each in zip(ranks, locations, strict=True)]
        infos = assign_ranks(self.settings, locations, [handle.gpus or [] for handle in ranks])
        if not self._trains_in_replica:
            infos = [dataclasses.replace(each, gpu_index=None, backend="gloo") for each in infos]
        self._is_on_nccl = infos[0].backend == "nccl"
        self.start_s = max(filter(None, watch.collect(starts)), default=self.start_s)
        (port,) = watch.collect([ranks[0].call(lambda r: r.listen(infos[0].address, timeout_s))])

        def join(handle: ReplicaHandle, info: RankInfo) -> Reply:
            return handle.call(lambda replica: replica.join(dataclasses.replace(info, port=port)))

        fallback = watch.collect(list(map(join, ranks, infos)))[0]
        if fallback and not self._said_fallback:
            self._said_fallback = True
            logger.warning("Exchanging gradients by gloo, which is slower: %s", fallback)

    def _start(self, handle: ReplicaHandle, here: ReplicaLocation, pool: Locations) -> Reply:
        """Starts a new replica. One that has started already leaves its last group instead."""
        if handle.gpus is not None:
            return handle.call(lambda replica: replica.leave())
        gpus = visible_gpus(here, pool, self.may_grow)
        handle.location = here
        handle.gpus = gpus
        return handle.call(lambda r: r.start(self._runner, self._hook, gpus, self._cpus))

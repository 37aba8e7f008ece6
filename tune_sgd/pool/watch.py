"""Waiting for a call on every rank, and finding the rank that is to blame when it fails."""

import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tune_sgd.errors import ReplicaLostError, ReplicaStuckError, TuneSGDError
from tune_sgd.pool.calls import record
from tune_sgd.pool.failure import Failure
from tune_sgd.pool.launchers.base import Launcher, ReplicaHandle, Reply
from tune_sgd.utils import memory

#: How long a rank may stay blocked after another has failed.
GRACE_S = 5.0
#: How long to wait for other ranks' errors, one of which may have come first.
_SETTLE_S = 0.25
_PROBE_S = 2.0


@dataclass
class Watch:
    """Waits for the ranks' replies, and raises the error of the rank that is to blame."""

    launcher: Launcher
    ranks: Sequence[ReplicaHandle]
    #: Called at the first fault, to free the ranks that wait.
    on_trouble: Callable[[], None]
    #: The setting to name if time runs out.
    limit: str
    #: On the monotonic clock.
    deadline: float = math.inf
    #: Counts from the watch's creation, so create it before the call is sent.
    kills: memory.KernelKills = field(default_factory=memory.KernelKills)

    def collect(
        self, replies: Sequence[Reply], patience_s: float = math.inf, has_watchdog: bool = False
    ) -> list[Any]:
        """Each rank's result. The last rank may finish `patience_s` after the first.

        NCCL `has_watchdog`, which ends a rank that has waited `patience_s` for another.
        """
        pending = {reply: rank for rank, reply in enumerate(replies)}
        values: dict[int, Any] = {}
        failures: dict[int, Failure] = {}
        deadline = self.deadline
        watchdog_due = time.monotonic() + patience_s if has_watchdog else math.inf
        while pending and (ready := self.launcher.wait([*pending], 1, deadline - time.monotonic())):
            rank = pending.pop(ready[0])
            value = self.launcher.result(ready[0])
            if isinstance(value, Failure):
                self.on_trouble()
                may_be_kill = memory.may_be_kill(value.summary, value.kind == "lost")
                if may_be_kill and self.kills.has_risen():
                    summary = f"{value.summary} The kernel has killed a process for memory."
                    value = dataclasses.replace(value, kind="memory", summary=summary)
                if value.kind == "lost":
                    suspects = self._suspects(pending) if time.monotonic() >= watchdog_due else ""
                    raise lost(rank, self.ranks[rank], f"died. {value.summary}{suspects}")
                failures[rank] = value
                wait_s = {"peer": GRACE_S, "timeout": _PROBE_S}.get(value.kind, _SETTLE_S)
            else:
                values[rank] = value
                wait_s = patience_s
            deadline = min(deadline, time.monotonic() + wait_s)
        if len(values) == len(replies):
            return [values[rank] for rank in range(len(replies))]
        self.on_trouble()
        raise self._blame(failures, sorted(pending.values()), len(replies))

    def _blame(self, failures: dict[int, Failure], pending: list[int], called: int) -> TuneSGDError:
        by_time = sorted(failures, key=lambda rank: failures[rank].time)
        if own := [rank for rank in by_time if not failures[rank].is_caused_by_peer]:
            return failures[own[0]].as_error(own[0])
        if not pending:
            first = failures[by_time[0]]
            others = [rank for rank in range(called) if rank != by_time[0]]
            message = (
                f"Rank {by_time[0]} on {first.host} waited in vain for the others (ranks {others}; "
                f"{self.limit}). They were too slow, or the ranks did not make the same collective "
                f"calls.\n\n{first.traceback}"
            )
            return ReplicaStuckError(message, by_time[0], first.host, first.traceback)
        stacks = self._stacks(pending)
        if silent := [rank for rank in pending if not stacks[rank]]:
            what = f"is stuck or cut off, and does not answer ({self.limit})."
            return lost(silent[0], self.ranks[silent[0]], what)
        host = self.ranks[pending[0]].host_name
        message = (
            f"Rank {pending[0]} on {host} is stuck: it did not catch up within {self.limit}. "
            f"Raise that setting if the rank is only slow.\n\n{_shown(stacks)}"
        )
        return ReplicaStuckError(message, pending[0], host, stacks[pending[0]])

    def _suspects(self, pending: dict[Reply, int]) -> str:
        """The ranks that are still busy, one of which the dead rank may have been waiting for."""
        ended = self.launcher.wait([*pending], len(pending), _PROBE_S)
        busy = sorted(rank for reply, rank in pending.items() if reply not in ended)
        if not busy:
            return ""
        return (
            f" NCCL ends a rank that waits longer than {self.limit}, so the cause may be that one "
            f"of the ranks {busy} is stuck.\n\n{_shown(self._stacks(busy))}"
        )

    def _stacks(self, wanted: list[int]) -> dict[int, str]:
        """Each wanted rank's stack. It is empty for a rank that does not answer."""
        probes = [self.ranks[rank].probe(record(lambda r: r.stack())) for rank in wanted]
        self.launcher.wait(probes, len(probes), _PROBE_S)
        answers = (self.launcher.answer(probe, 0) for probe in probes)
        return {r: a if isinstance(a, str) else "" for r, a in zip(wanted, answers, strict=True)}


def _shown(stacks: dict[int, str]) -> str:
    return "\n".join(
        f"Rank {rank} is at:\n{stack}" if stack else f"Rank {rank} does not answer."
        for rank, stack in stacks.items()
    )


def lost(rank: int, handle: ReplicaHandle, what: str) -> ReplicaLostError:
    fix = "Set max_retries to recover from lost replicas."
    message = f"Rank {rank} on {handle.host_name} {what}\n{fix}"
    return ReplicaLostError(message, rank, handle.host_name)

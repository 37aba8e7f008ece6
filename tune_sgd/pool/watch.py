"""Waiting for a call on every rank, and finding the rank that is to blame when it fails."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from tune_sgd.errors import ReplicaLostError, ReplicaStuckError, TuneSGDError
from tune_sgd.pool.calls import record
from tune_sgd.pool.failure import Failure
from tune_sgd.pool.launchers.base import Launcher, ReplicaHandle, Reply

#: How long a rank may stay blocked after another has failed.
GRACE_S = 5.0
#: How long to wait for other ranks' errors, one of which may have come first.
_SETTLE_S = 0.25
_PROBE_S = 2.0
Ranks = Sequence[ReplicaHandle]


def collect(
    launcher: Launcher,
    ranks: Sequence[ReplicaHandle],
    replies: Sequence[Reply],
    on_trouble: Callable[[], None],
    patience_s: float,
    limit: str,
    deadline: float = math.inf,
    has_watchdog: bool = False,
) -> list[Any]:
    """Each rank's result. `on_trouble` is called at the first fault, to free waiting ranks.

    The last rank may finish `patience_s` after the first, and no later than the monotonic
    `deadline`. `limit` is the setting to name if time runs out. NCCL `has_watchdog`, which ends a
    rank that has waited `patience_s` for another.
    """
    pending = {reply: rank for rank, reply in enumerate(replies)}
    values: dict[int, Any] = {}
    failures: dict[int, Failure] = {}
    watchdog_due = time.monotonic() + patience_s if has_watchdog else math.inf
    while pending and (ready := launcher.wait([*pending], 1, deadline - time.monotonic())):
        rank, value = pending.pop(ready[0]), launcher.result(ready[0])
        if isinstance(value, Failure):
            on_trouble()
            if value.kind == "lost":
                is_late = time.monotonic() >= watchdog_due
                suspects = _suspects(launcher, ranks, pending, limit) if is_late else ""
                raise lost(rank, ranks[rank], f"died. {value.summary}{suspects}")
            failures[rank] = value
            wait_s = {"peer": GRACE_S, "timeout": _PROBE_S}.get(value.kind, _SETTLE_S)
        else:
            values[rank], wait_s = value, patience_s
        deadline = min(deadline, time.monotonic() + wait_s)
    if len(values) == len(replies):
        return [values[rank] for rank in range(len(replies))]
    on_trouble()
    raise _blame(launcher, ranks, failures, sorted(pending.values()), limit)


def _blame(
    launcher: Launcher, ranks: Ranks, failures: dict[int, Failure], pending: list[int], limit: str
) -> TuneSGDError:
    by_time = sorted(failures, key=lambda rank: failures[rank].time)
    if own := [rank for rank in by_time if not failures[rank].is_caused_by_peer]:
        return failures[own[0]].as_error(own[0])
    if not pending:
        first = failures[by_time[0]]
        others = [rank for rank in range(len(ranks)) if rank != by_time[0]]
        message = (
            f"Rank {by_time[0]} on {first.host} waited in vain for the others (ranks {others}; "
            f"{limit}). They were too slow, or the ranks did not make the same collective calls."
        )
        stack = first.traceback
        return ReplicaStuckError(f"{message}\n\n{stack}", by_time[0], first.host, stack)
    stacks = _stacks(launcher, ranks, pending)
    for rank in (rank for rank in pending if not stacks[rank]):
        return lost(rank, ranks[rank], f"is stuck or cut off, and does not answer ({limit}).")
    rank, details = pending[0], _shown(stacks)
    message = (
        f"Rank {rank} on {ranks[rank].host_name} is stuck: it did not catch up within {limit}. "
        f"Raise that setting if the rank is only slow.\n\n{details}"
    )
    return ReplicaStuckError(message, rank, ranks[rank].host_name, stacks[rank])


def _suspects(launcher: Launcher, ranks: Ranks, pending: dict[Reply, int], limit: str) -> str:
    """The ranks that are still busy, one of which the dead rank may have been waiting for."""
    ended = launcher.wait([*pending], len(pending), _PROBE_S)
    if not (busy := sorted(rank for reply, rank in pending.items() if reply not in ended)):
        return ""
    return (
        f" NCCL ends a rank that waits longer than {limit}, so the cause may be that one of the "
        f"ranks {busy} is stuck.\n\n{_shown(_stacks(launcher, ranks, busy))}"
    )


def _stacks(launcher: Launcher, ranks: Ranks, wanted: list[int]) -> dict[int, str]:
    """Empty for a rank that does not answer."""
    probes = [ranks[rank].probe(record(lambda replica: replica.stack())) for rank in wanted]
    answered = launcher.wait(probes, len(probes), _PROBE_S)
    answers = (launcher.result(probe) if probe in answered else None for probe in probes)
    return {r: a if isinstance(a, str) else "" for r, a in zip(wanted, answers, strict=True)}


def _shown(stacks: dict[int, str]) -> str:
    return "\n".join(
        f"Rank {rank} is at:\n{stack}" if stack else f"Rank {rank} does not answer."
        for rank, stack in stacks.items()
    )


def lost(rank: int, handle: ReplicaHandle, what: str) -> ReplicaLostError:
    host, fix = handle.host_name, "Set max_retries to recover from lost replicas."
    return ReplicaLostError(f"Rank {rank} on {host} {what}\n{fix}", rank, host)

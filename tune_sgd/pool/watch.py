"""Waiting for a call on every rank, and finding the rank that is to blame when it fails."""

from __future__ import annotations

import math
import socket
import time
from collections.abc import Callable, Sequence
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from tune_sgd.errors import ReplicaLostError, ReplicaStuckError, TuneSGDError
from tune_sgd.pool.member import Member
from tune_sgd.replica.failure import Failure

#: How long a rank may stay blocked after another has failed.
GRACE_S = 5.0
#: How long to wait for other ranks' errors, one of which may have come first.
_SETTLE_S = 0.25
_PROBE_S = 2.0
_WAKE_S = 1.0


def collect(
    members: Sequence[Member],
    refs: Sequence[ray.ObjectRef[Any]],
    on_trouble: Callable[[], None],
    patience_s: float,
    limit: str,
    deadline: float = math.inf,
) -> list[Any]:
    """Each rank's result.

    Args:
        members: The ranks.
        refs: The call on each.
        on_trouble: Called at the first sign of a fault, to free the ranks that are waiting.
        patience_s: How long after the first rank the last may finish.
        limit: The setting to name if time runs out.
        deadline: The `time.monotonic()` by which all must finish.
    """
    pending = {ref: rank for rank, ref in enumerate(refs)}
    values: dict[int, Any] = {}
    failures: dict[int, Failure] = {}
    while pending:
        ready = _first_ready(list(pending), deadline)
        if ready is None:
            break
        rank = pending.pop(ready)
        try:
            value = ray.get(ready)
        except RayTaskError as error:
            value = Failure("code", str(error.cause), str(error), socket.gethostname(), time.time())
        except RayError as error:
            on_trouble()
            raise lost(rank, members[rank], f"died. Ray says: {error}") from None
        if isinstance(value, Failure):
            on_trouble()
            failures[rank] = value
            wait_s = {"peer": GRACE_S, "timeout": _PROBE_S}.get(value.kind, _SETTLE_S)
        else:
            values[rank], wait_s = value, patience_s
        deadline = min(deadline, time.monotonic() + wait_s)
    if len(values) == len(refs):
        return [values[rank] for rank in range(len(refs))]
    on_trouble()
    raise _blame(members, failures, sorted(pending.values()), limit)


def _first_ready(refs: list[ray.ObjectRef[Any]], deadline: float) -> ray.ObjectRef[Any] | None:
    # Ray keeps the error of a signal's handler (an alarm's, say) until its wait is over, and then
    # wraps it in a SystemError. So each wait is short.
    while True:
        left = max(0.0, deadline - time.monotonic())
        try:
            ready, _ = ray.wait(refs, timeout=min(left, _WAKE_S))
        except SystemError as error:
            raise error.__cause__ or error from None
        if ready or left <= _WAKE_S:
            return ready[0] if ready else None


def _blame(
    members: Sequence[Member], failures: dict[int, Failure], pending: list[int], limit: str
) -> TuneSGDError:
    by_time = sorted(failures, key=lambda rank: failures[rank].time)
    if own := [rank for rank in by_time if not failures[rank].is_echo]:
        return failures[own[0]].as_error(own[0])
    if not pending:
        first = failures[by_time[0]]
        others = [rank for rank in range(len(members)) if rank != by_time[0]]
        return ReplicaStuckError(
            f"Rank {by_time[0]} on {first.host} waited in vain for the others (ranks {others}; "
            f"{limit}). They were too slow, or the ranks did not make the same collective calls."
            f"\n\n{first.traceback}",
            by_time[0],
            first.host,
            first.traceback,
        )
    probes = [members[rank].probe("stack") for rank in pending]
    answered, _ = ray.wait(probes, num_returns=len(probes), timeout=_PROBE_S)
    stacks = {}
    for rank, probe in zip(pending, probes, strict=True):
        try:
            stacks[rank] = ray.get(probe, timeout=0 if probe not in answered else None)
        except RayError:
            return lost(rank, members[rank], f"is stuck or cut off, and does not answer ({limit}).")
    details = "\n".join(f"Rank {rank} is at:\n{stack}" for rank, stack in stacks.items())
    rank = pending[0]
    return ReplicaStuckError(
        f"Rank {rank} on {members[rank].host_name} is stuck: it did not catch up within {limit}. "
        f"Raise that setting if the rank is only slow.\n\n{details}",
        rank,
        members[rank].host_name,
        stacks[rank],
    )


def lost(rank: int, member: Member, what: str) -> ReplicaLostError:
    return ReplicaLostError(
        f"Rank {rank} on {member.host_name} {what}\nSet max_retries to recover from lost replicas.",
        rank,
        member.host_name,
    )

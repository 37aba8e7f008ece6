"""An exception in a replica as plain text, which can always travel. It imports no torch."""

from __future__ import annotations

import re
import socket
import time
import traceback
from dataclasses import dataclass
from typing import Literal

from tune_sgd.errors import (
    CheckpointError,
    PeerError,
    ReplicaError,
    ReplicaSettingsError,
    SettingsError,
    TuneSGDError,
)

#: "peer" and "timeout" are echoes of a fault on another rank. The others are this rank's own.
Kind = Literal["code", "settings", "checkpoint", "peer", "timeout"]

_TRANSPORT = re.compile(r"PeerError|gloo/|NCCL|DistNetworkError|DistStoreError|DistBackendError")
_TIMEOUT = re.compile(r"timed out|timeout", re.IGNORECASE)


@dataclass(frozen=True)
class Failure:
    kind: Kind
    summary: str
    traceback: str
    host: str
    time: float

    @classmethod
    def of(cls, error: BaseException) -> Failure:
        kind = _kind(error)
        own = isinstance(error, TuneSGDError)
        return cls(
            kind,
            str(error) if own else traceback.format_exception_only(error)[-1].strip(),
            "".join(traceback.format_exception(error)),
            socket.gethostname(),
            time.time(),
        )

    @property
    def is_echo(self) -> bool:
        return self.kind in ("peer", "timeout")

    def as_error(self, rank: int) -> TuneSGDError:
        if self.kind == "checkpoint":
            return CheckpointError(self.summary)
        if self.kind == "settings":
            message = f"{self.summary} (rank {rank} on {self.host})"
            return ReplicaSettingsError(message, rank, self.host, self.traceback)
        message = f"Rank {rank} on {self.host} failed: {self.summary}\n\n{self.traceback}"
        return ReplicaError(message, rank, self.host, self.traceback)


def _kind(error: BaseException) -> Kind:
    if isinstance(error, SettingsError):
        return "settings"
    if isinstance(error, CheckpointError):
        return "checkpoint"
    # The user's code may have wrapped the transport's error in one of its own.
    link: BaseException | None = error
    for _ in range(10):
        if link is None:
            break
        text = traceback.format_exception_only(link)[0]
        if isinstance(link, PeerError) or (
            isinstance(link, RuntimeError) and _TRANSPORT.search(text)
        ):
            return "timeout" if _TIMEOUT.search(text) else "peer"
        link = link.__cause__ or link.__context__
    return "code"

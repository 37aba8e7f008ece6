"""`Failure`, and telling a rank's own error from one that a peer caused. It imports no torch."""

import re
import socket
import time
import traceback
from dataclasses import dataclass, field
from typing import Literal

from tune_sgd import errors
from tune_sgd.utils import memory

#: "peer" and "timeout" follow from a fault on another rank. "lost": the replica itself is gone.
Kind = Literal["code", "settings", "checkpoint", "memory", "peer", "timeout", "lost"]

_TRANSPORT = re.compile(r"PeerError|gloo/|NCCL|DistNetworkError|DistStoreError|DistBackendError")
#: NCCL also fails by itself, as on a full /dev/shm or a wrong driver. Only these follow a peer.
_NCCL_ECHO = re.compile(
    r"ncclRemoteError|remote process|by (remote )?peer|was aborted|operation timeout|timed out"
    r"|key-value store",
    re.IGNORECASE,
)
_TIMEOUT = re.compile(r"timed out|timeout", re.IGNORECASE)


@dataclass(frozen=True)
class Failure:
    """An exception in a replica as plain text, which can always be pickled."""

    kind: Kind
    summary: str
    traceback: str = ""
    host: str = field(default_factory=socket.gethostname)
    time: float = field(default_factory=time.time)

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        own = isinstance(error, errors.TuneSGDError)
        summary = str(error) if own else traceback.format_exception_only(error)[-1].strip()
        return cls(_kind(error), summary, "".join(traceback.format_exception(error)))

    @property
    def is_caused_by_peer(self) -> bool:
        return self.kind in ("peer", "timeout")

    def as_error(self, rank: int) -> errors.TuneSGDError:
        if self.kind == "checkpoint":
            return errors.CheckpointError(self.summary)
        if self.kind == "settings":
            message = f"{self.summary} (rank {rank} on {self.host})"
            return errors.ReplicaSettingsError(message, rank, self.host, self.traceback)
        message = f"Rank {rank} on {self.host} failed: {self.summary}\n\n{self.traceback}"
        if self.kind == "memory":
            return errors.ReplicaMemoryError(
                memory.explained(message), rank, self.host, self.traceback
            )
        return errors.ReplicaError(message, rank, self.host, self.traceback)


def _kind(error: BaseException) -> Kind:
    if isinstance(error, errors.SettingsError):
        return "settings"
    if isinstance(error, errors.CheckpointError):
        return "checkpoint"
    # The user's code may have wrapped the transport's error in one of its own.
    link: BaseException | None = error
    for _ in range(10):
        if link is None:
            break
        text = traceback.format_exception_only(link)[0]
        if memory.is_refused_allocation(text):
            return "memory"
        if isinstance(link, errors.PeerError | RuntimeError) and _TRANSPORT.search(text):
            if "NCCL" in text and not _NCCL_ECHO.search(text):
                return "code"
            return "timeout" if _TIMEOUT.search(text) else "peer"
        link = link.__cause__ or link.__context__
    return "code"

"""The errors that tune_sgd raises, and its warnings."""

import difflib
import warnings
from collections.abc import Iterable

#: Begins the message of a `ReplicaMemoryError`, by which a stored error is known as one.
OUT_OF_MEMORY = "The trial ran out of memory."


def warn(message: str) -> None:
    """Warns, naming the line that called it: the user's own call is often in another process."""
    warnings.warn(message, stacklevel=2)


def did_you_mean(name: object, known: Iterable[object]) -> str:
    """A space and a sentence that names the closest of `known`, or nothing if none is close."""
    guesses = difflib.get_close_matches(str(name), [*map(str, known)], n=1)
    return f" Did you mean {guesses[0]!r}?" if guesses else ""


class TuneSGDError(Exception):
    """Base class of every error of this package."""


class SettingsError(TuneSGDError, ValueError):
    """A setting, or what a creator returned, cannot be used."""


class RefusedError(SettingsError):
    """The check has found that a sweep would give wrong results."""


class CheckpointError(TuneSGDError):
    """A checkpoint cannot be written, read, or loaded into this run."""


class ReplicaError(TuneSGDError):
    """A replica raised, died or got stuck.

    Attributes:
        rank: The rank that failed first.
        host: The name of its machine.
        remote_traceback: Its traceback, or its stack if it was stuck. Empty if it died.
    """

    def __init__(
        self, message: str, rank: int | None = None, host: str = "", remote_traceback: str = ""
    ) -> None:
        super().__init__(message)
        self.rank = rank
        self.host = host
        self.remote_traceback = remote_traceback


class ReplicaSettingsError(ReplicaError, SettingsError):
    """Bad input that only shows inside a replica, where the creators run."""


class ReplicaLostError(ReplicaError):
    """A replica's process or machine is gone. The one fault that `max_retries` covers."""


class ReplicaMemoryError(ReplicaError):
    """A replica ran out of memory. The same config would do so again, so nothing retries it."""


class ReplicaStuckError(ReplicaError):
    """A rank did not finish a call in time, so it cannot take another."""


class PeerError(TuneSGDError):
    """Raised inside a replica when another rank left the group, or was waited for too long."""

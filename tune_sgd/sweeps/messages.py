"""What a `Study` is told by the executor, about its trials."""

from typing import Any, NamedTuple


class Started(NamedTuple):
    """A trial has begun, or goes on from a checkpoint, which may be another trial's."""

    trial_id: str


class Reported(NamedTuple):
    """A trial has a result that the scheduler has not seen yet. "done" is the trial's own word."""

    trial_id: str
    result: dict[str, Any]


class Judged(NamedTuple):
    """A new result's fate is settled: it is "done" if the trial ends with it."""

    trial_id: str
    result: dict[str, Any]


class Saved(NamedTuple):
    """A trial's folder has a new checkpoint, of the weights that gave `result`."""

    trial_id: str
    checkpoint: str
    result: dict[str, Any]
    config: dict[str, Any]


class InUse(NamedTuple):
    """The paths of all checkpoints that the executor may still load. Others can be pruned."""

    paths: list[str]


class Ended(NamedTuple):
    """A trial has left the executor, with its last result or with an error."""

    trial_id: str
    result: dict[str, Any] | None = None
    error: str | None = None


News = Started | Reported | Judged | Saved | InUse | Ended

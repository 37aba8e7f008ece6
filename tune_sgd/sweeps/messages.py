"""What a `Study` is told: the executor's news of its trials, and the user's commands."""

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


class StopTrial(NamedTuple):
    """Ends a trial for good, after its current iteration and with that checkpoint."""

    trial_id: str


class StopSweep(NamedTuple):
    """Ends this call once each running trial has saved an iteration. The next call goes on."""


class AddConfig(NamedTuple):
    """Runs a config next, beyond `num_samples`. What it leaves out is drawn from the space."""

    config: dict[str, Any]


News = Started | Reported | Judged | Saved | InUse | Ended
Command = StopTrial | StopSweep | AddConfig

"""Recovery as a state machine: where a run's state is safe, and what to do about an error.

It calls no replica. `Session` reports the events and carries out the responses.
"""

from enum import Enum, auto

from tune_sgd.errors import ReplicaLostError, ReplicaStuckError
from tune_sgd.pool.spool import Snapshot


class State(Enum):
    """Where the run's state is."""

    #: The replicas hold no run. The spec and any snapshot build it.
    UNBUILT = auto()
    #: The replicas hold the run, and the spec and any snapshot would build the same one.
    SAVED = auto()
    #: The replicas hold the only copy of the run.
    UNSAVED = auto()
    CLOSED = auto()


class Event(Enum):
    """What moves a run from one `State` to another."""

    BUILT = auto()
    #: A call changed the run, or may have, and no snapshot followed it.
    CHANGED = auto()
    SNAPSHOT_TAKEN = auto()
    #: Replicas joined or left, so every rank must build the run again.
    RANKS_CHANGED = auto()


class Response(Enum):
    """What the session does about an error."""

    #: Replace the lost replicas, rebuild the run, and make the call again.
    REPLAY = auto()
    #: Ask a survivor for a snapshot. With one, replay; without, close.
    SALVAGE = auto()
    #: Raise the error. The run goes on.
    RAISE = auto()
    #: End the replicas, and raise the error.
    CLOSE = auto()


#: Any other pair is a bug. Above all, ranks may not change while they hold the only copy.
_TRANSITIONS = {
    (State.UNBUILT, Event.BUILT): State.SAVED,
    (State.UNBUILT, Event.CHANGED): State.UNBUILT,  # A first restore that failed.
    (State.UNBUILT, Event.RANKS_CHANGED): State.UNBUILT,
    (State.SAVED, Event.CHANGED): State.UNSAVED,
    (State.SAVED, Event.SNAPSHOT_TAKEN): State.SAVED,
    (State.SAVED, Event.RANKS_CHANGED): State.UNBUILT,
    (State.UNSAVED, Event.CHANGED): State.UNSAVED,
    (State.UNSAVED, Event.SNAPSHOT_TAKEN): State.SAVED,
}


class Recovery:
    """A run's `State`, and the snapshot that would rebuild it."""

    def __init__(self, snapshot: Snapshot | None = None) -> None:
        self.state = State.UNBUILT
        #: None stands for a run that has just begun, or is UNSAVED.
        self.snapshot = snapshot

    def on(self, event: Event, snapshot: Snapshot | None = None) -> None:
        self.state = _TRANSITIONS[self.state, event]
        if event is Event.SNAPSHOT_TAKEN or self.state is State.UNSAVED:
            self.snapshot = snapshot

    def close(self) -> None:
        self.state = State.CLOSED
        self.snapshot = None

    def respond(self, error: BaseException, retries: int, started: bool, fatal: bool) -> Response:
        """What to do about an error in a call that has `retries` left.

        The call has not `started` while its replicas are being readied. An error in a `fatal` call
        leaves the ranks in the middle of a step.
        """
        if isinstance(error, ReplicaLostError):
            if not retries or (self.state is State.UNSAVED and started):
                return Response.CLOSE
            return Response.SALVAGE if self.state is State.UNSAVED else Response.REPLAY
        survivable = isinstance(error, Exception) and not isinstance(error, ReplicaStuckError)
        return Response.RAISE if survivable and started and not fatal else Response.CLOSE

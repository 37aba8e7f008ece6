"""Recovery's state machine, and the session that carries it out, with no process at all."""

import pickle
import types

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tune_sgd import ReplicaError, TuneSGDError
from tune_sgd.errors import ReplicaLostError, ReplicaStuckError
from tune_sgd.pool.calls import record
from tune_sgd.pool.recovery import Event, Recovery, Response, State
from tune_sgd.pool.session import Session
from tune_sgd.settings.groups import PoolSettings

LOST, STUCK, RAISED = ReplicaLostError("lost"), ReplicaStuckError("stuck"), ReplicaError("raised")


@pytest.mark.parametrize(
    ("state", "error", "retries", "started", "fatal", "expected"),
    [
        (State.SAVED, LOST, 1, True, True, Response.REPLAY),
        (State.UNBUILT, LOST, 1, False, False, Response.REPLAY),
        (State.SAVED, LOST, 0, True, False, Response.CLOSE),
        (State.UNSAVED, LOST, 1, False, False, Response.SALVAGE),
        (State.UNSAVED, LOST, 1, True, False, Response.CLOSE),
        (State.SAVED, RAISED, 1, True, False, Response.RAISE),
        (State.SAVED, RAISED, 1, True, True, Response.CLOSE),
        (State.UNBUILT, RAISED, 1, False, False, Response.CLOSE),
        (State.SAVED, STUCK, 1, True, False, Response.CLOSE),
        (State.SAVED, KeyboardInterrupt(), 1, True, False, Response.CLOSE),
    ],
)
def test_the_response_to_an_error(state, error, retries, started, fatal, expected):
    recovery = Recovery()
    recovery.state = state
    assert recovery.respond(error, retries, started, fatal) is expected


def test_ranks_may_not_change_while_they_hold_the_only_copy():
    recovery = Recovery()
    recovery.on(Event.BUILT)
    recovery.on(Event.CHANGED)
    with pytest.raises(KeyError):
        recovery.on(Event.RANKS_CHANGED)


class ImaginaryPool:
    """Its run is a list of numbers. It loses a replica just after the calls named in `deaths`."""

    def __init__(self, deaths, can_salvage):
        self.settings = PoolSettings()
        self.deaths, self.can_salvage = deaths, can_salvage
        self.calls, self.run, self.was_lost, self.is_shut_down = 0, None, False, False

    def call(self, call):
        (*_, method), args = record(call)
        result = None
        if method == "build":
            self.run = [] if args[1] is None else pickle.loads(args[1])
        elif method == "add":
            self.run.append(args[0])
        elif method == "save":
            result = pickle.dumps(self.run)
        self.calls += 1
        if self.calls in self.deaths:
            raise LOST
        return [result]

    def form(self, grow):
        changed, self.was_lost = self.was_lost, False
        self.run = None if changed else self.run
        return changed

    def expect_loss(self):
        self.was_lost = True

    def salvage(self):
        return pickle.dumps(self.run) if self.can_salvage else None

    def can_grow(self):
        return False

    def shutdown(self, force):
        self.is_shut_down = True


@given(st.lists(st.integers(0, 2), max_size=6), st.sets(st.integers(1, 20)), st.booleans())
def test_each_call_counts_once_or_the_session_ends(retries, deaths, can_salvage):
    pool = ImaginaryPool(deaths, can_salvage)
    session = Session(pool, spec=types.SimpleNamespace(is_sharded=False))
    for number, most in enumerate(retries):
        calls = pool.calls
        try:
            session.change(lambda runner, number=number: runner.add(number), most)
        except ReplicaLostError:
            losses = len(deaths & set(range(calls + 1, pool.calls + 1)))
            had_no_snapshot = number and not retries[number - 1] and not can_salvage
            assert losses > most or had_no_snapshot, "it gave up early"
            assert pool.is_shut_down
            with pytest.raises(TuneSGDError, match="loss of a replica"):
                session.start()
            return
        assert pool.run == list(range(number + 1))
    assert session.restarts == len(deaths & set(range(pool.calls + 1)))

"""`Launcher` and `ReplicaHandle`: what a pool needs in order to start replicas and call them."""

import abc
import concurrent.futures as futures
import time
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from tune_sgd.pool.calls import Call, record
from tune_sgd.pool.failure import Failure
from tune_sgd.pool.ranks import ReplicaLocation
from tune_sgd.pool.replica import Replica
from tune_sgd.settings.groups import PoolSettings
from tune_sgd.utils.serialization import Serialized

#: A call's pending result, which only its launcher can read: a `Future`, unless it overrides that.
Reply = Any


class ReplicaHandle(abc.ABC):
    """The coordinator's end of one replica."""

    def __init__(self, slot: int) -> None:
        #: The replica's place in the launcher's reservation. A replacement gets the same.
        self.slot = slot
        #: Ready once the replica runs. Its result is the `location`.
        self.placed = self.call(lambda replica: replica.locate())
        self.location: ReplicaLocation | None = None
        #: Its CUDA_VISIBLE_DEVICES, fixed when it starts. None until then.
        self.gpus: list[str] | None = None
        #: Ready once the replica has left a group that broke.
        self.left: Reply | None = None
        self.is_replacement = False
        #: Whether the replica runs outside the reservation.
        self.is_borrowed = False

    @property
    def host_name(self) -> str:
        return self.location.name if self.location else "a machine not yet known"

    def call(self, call: Callable[[Replica], object]) -> Reply:
        """Sends a call such as `lambda replica: replica.leave()`."""
        return self.send(record(call))

    @abc.abstractmethod
    def send(self, call: Call) -> Reply:
        """Queues a call behind those that were sent before it."""

    @abc.abstractmethod
    def probe(self, call: Call) -> Reply:
        """Makes a call at once, in another thread of the replica, even while that is busy."""

    @abc.abstractmethod
    def kill(self) -> None: ...


class Launcher(abc.ABC):
    """Starts replicas, and waits for their replies."""

    #: How the user's objects reach this launcher's replicas.
    serialized: ClassVar[type[Serialized]] = Serialized

    def __init__(self, settings: PoolSettings, replicas_per_machine: int = 1) -> None:
        """Each `replicas_per_machine` replicas in a row must share a machine."""
        self.settings = settings
        #: Whether replicas must start with nothing imported, where the launcher can do that.
        self.needs_new_processes = False

    @property
    def is_running(self) -> bool:
        """False once what ran the replicas has been shut down, and they with it."""
        return True

    def check_room(self, replicas: int) -> None:  # noqa: B027
        """Raises `SettingsError` if this many replicas can never be placed."""

    @abc.abstractmethod
    def launch(self, slots: range) -> list[ReplicaHandle]:
        """Starts a replica in each slot, as soon as it has room. It does not wait for them."""

    def may_borrow(self, held: int, placement: str, patience_s: float, settle: bool) -> int:
        """How many replicas may run outside the reservation, of which `held` do. 0 if others wait.

        `placement` is the trial's strategy. Other trials have `patience_s` to claim their part.
        With `settle` it waits a moment and looks again, for an answer that will be acted on.
        """
        return 0

    def borrow(self, slot: int) -> ReplicaHandle:
        """Starts a replica that `may_borrow` has allowed. Killing it gives its resources back."""
        return self.launch(range(slot, slot + 1))[0]

    def release(self) -> None:  # noqa: B027
        """Gives back what was reserved for the replicas."""

    def wait(self, replies: Sequence[Reply], count: int, timeout_s: float) -> list[Reply]:
        """The replies that are ready, once `count` of them are or the time is up."""
        deadline = time.monotonic() + timeout_s
        while pending := [reply for reply in replies if not reply.done()]:
            left_s = deadline - time.monotonic()
            if len(replies) - len(pending) >= count or left_s <= 0:
                break
            futures.wait(pending, min(left_s, 3600), futures.FIRST_COMPLETED)
        return [reply for reply in replies if reply.done()]

    def result(self, reply: Reply) -> Any:
        """A ready reply's value, or a `Failure`. Its kind is "lost" if the replica is gone."""
        return reply.result()

    def answer(self, reply: Reply, wait_s: float) -> Any:
        """The reply's `result`, or a `Failure` of the kind "timeout" after `wait_s`."""
        is_ready = self.wait([reply], 1, wait_s)
        return self.result(reply) if is_ready else Failure("timeout", "It did not answer.")

    def share(self, call: Call) -> Call:
        """The call in the form that is cheapest to send to every replica."""
        return call

    def own_node(self) -> str:
        """The `ReplicaLocation.node_id` of the calling process."""
        return "local"

    def describe_room(self) -> str:
        """For the message that replicas are waiting for room."""
        return "This machine is slow to start them"

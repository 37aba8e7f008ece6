"""A barrier between the ranks of one host, which can carry a few bytes.

It is built on pipes, because the kernel then orders memory on every processor, lets a waiting rank
sleep, and reports a dead writer at once.
"""

import functools
import os
import select
import struct
import time
import weakref
from collections.abc import Mapping

from tune_sgd.errors import PeerError, SettingsError

_HEADER = struct.Struct("<QH")
#: A message up to PIPE_BUF is written and read whole.
MOST_BYTES = 4096 - _HEADER.size
#: How long to spin before sleeping. Ranks usually arrive within it, and waking costs as much.
_SPIN_S = 0.001

_open: weakref.WeakSet["Pipes"] = weakref.WeakSet()


class Pipes:
    """One rank's pipes. It owns a descriptor to read and one to write for each other rank."""

    def __init__(
        self, rank: int, inbound: Mapping[int, int], outbound: Mapping[int, int], timeout_s: float
    ) -> None:
        self._rank = rank
        self._inbound = dict(inbound)
        self._outbound = dict(outbound)
        self._timeout_s = timeout_s
        self._polls = {peer: select.poll() for peer in inbound}
        for peer, descriptor in inbound.items():
            self._polls[peer].register(descriptor, select.POLLIN)
            os.set_blocking(descriptor, False)
        _open.add(self)
        _close_in_forks()

    def barrier(self, tag: int, payload: bytes = b"") -> list[bytes]:
        """Returns every rank's payload once all have arrived. All must bring the same `tag`."""
        if not self._outbound:
            raise PeerError("This rank has left its group.")
        message = _HEADER.pack(tag, len(payload)) + payload
        for peer, descriptor in self._outbound.items():
            try:
                os.write(descriptor, message)
            except BrokenPipeError:
                raise PeerError(f"Rank {peer} has left the group.") from None
        return [
            payload if peer == self._rank else self._receive(peer, tag)
            for peer in range(len(self._inbound) + 1)
        ]

    def close(self) -> None:
        for descriptors in (self._inbound, self._outbound):
            while descriptors:
                os.close(descriptors.popitem()[1])

    def _receive(self, peer: int, tag: int) -> bytes:
        try:
            # The last rank to arrive holds up the others, so it makes as few calls as it can.
            header = os.read(self._inbound[peer], _HEADER.size)
        except BlockingIOError:
            header = None
        if header is None:
            self._wait_for(peer)
            header = os.read(self._inbound[peer], _HEADER.size)
        if not header:
            raise PeerError(f"Rank {peer} has left the group.")
        their_tag, length = _HEADER.unpack(header)
        if their_tag != tag:
            raise SettingsError(
                f"Ranks {self._rank} and {peer} are out of step. Every rank must take the same "
                "batches from its iterator, and call backward() as often and on the same "
                "parameters. For a model that skips some, set find_unused_parameters=True."
            )
        return os.read(self._inbound[peer], length) if length else b""

    def _wait_for(self, peer: int) -> None:
        poll = self._polls[peer].poll
        sleep_at = time.perf_counter() + _SPIN_S
        while not poll(0):
            if time.perf_counter() < sleep_at:
                # With more ranks than cores, the awaited one may need this very core.
                os.sched_yield()
            elif not poll(min(self._timeout_s * 1000, 2**31 - 1)):
                raise PeerError(f"Timed out after {self._timeout_s:g} s waiting for rank {peer}.")


@functools.cache
def _close_in_forks() -> None:
    """A loader subprocess that kept the pipes open would hide this rank's death from its peers."""
    os.register_at_fork(after_in_child=lambda: [each.close() for each in _open])  # type: ignore[func-returns-value]

"""`Pace`: which number of workers pays for a trial, judged by the times of its iterations."""

import math
import statistics

#: A larger pool must take less than this share of the smaller one's time.
_FASTER = 0.95
#: The median of so many iterations counts, so that a stall or an epoch's short end does not.
_KEPT = 3
#: A size that has not paid is tried again once the trial is this many times as old.
_BACK_OFF = 3


class Pace:
    """The times of a trial's iterations at each pool size, and what follows from them."""

    def __init__(self, most: int, virtual_workers: int | None) -> None:
        #: The most workers that the trial may ever have.
        self.limit = most
        #: After growing has not paid: the size to stay within, and up to what age.
        self._ceiling = most, 0.0
        self.iterations = 0
        #: The most iterations that are still to come.
        self.left = math.inf
        self._virtual = virtual_workers
        self._trained_s = 0.0
        #: For each pool size up to the current one, the seconds of its latest iterations.
        self._seconds: dict[int, list[float]] = {}

    @property
    def most(self) -> int:
        size, until_s = self._ceiling
        return min(size, self.limit) if self._trained_s < until_s else self.limit

    def record(self, size: int, seconds: float) -> None:
        self._seconds = {each: times for each, times in self._seconds.items() if each <= size}
        self._seconds[size] = [*self._seconds.get(size, []), seconds][-_KEPT:]
        self._trained_s += seconds
        self.iterations += 1

    def iteration_s(self, size: int) -> float:
        return statistics.median_low(self._seconds.get(size, [0.0]))

    def useful(self, size: int) -> int:
        """The fewest workers that are as fast as `size`: 3 run 4 virtual ones no faster than 2."""
        size = min(size, self.most)
        return math.ceil(self._virtual / self._turns(size)) if self._virtual else size

    def gain(self, size: int, larger: int) -> float:
        """The share of the time that growing would save at best."""
        return 1 - self._turns(larger) / self._turns(size)

    def pays(self, size: int, larger: int, start_s: float, build_s: float) -> bool:
        """Whether to grow, with replicas that take `start_s` to start and a run to build anew.

        A scheduler may stop a trial at any time, so it is expected to run as long again, within
        its limit. The build counts twice, since the workers may have to be given back.
        """
        if larger <= size or not self.is_measured(size):
            return False
        expected_s = min(self._trained_s, self.left * self.iteration_s(size))
        return (expected_s - start_s) * self.gain(size, larger) > 2 * build_s

    def size_to_keep(self, size: int) -> int:
        """`size`, or the last smaller one if that was about as fast."""
        smaller = self._smaller(size)
        if not smaller or not self.is_measured(size):
            return size
        if self.iteration_s(size) < _FASTER * self.iteration_s(smaller):
            return size
        self._ceiling = (smaller + size) // 2, _BACK_OFF * self._trained_s
        return smaller

    def _turns(self, size: int) -> float:
        return math.ceil(self._virtual / size) if self._virtual else 1 / size

    def _smaller(self, size: int) -> int:
        return max((each for each in self._seconds if each < size), default=0)

    def is_measured(self, size: int) -> bool:
        """A first iteration warms up, so it can be compared only with another first one."""
        before = self._seconds.get(self._smaller(size), [0.0])
        return len(self._seconds.get(size, [])) >= min(2, len(before))

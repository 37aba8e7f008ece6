"""`Logs`: what the Trainer has logged since the last result."""

from collections.abc import Mapping
from typing import Any

from tune_sgd.training.lockstep import Lockstep
from tune_sgd.utils.metrics import is_number, plain


class Logs:
    """A value in which the ranks differ is taken for a mean over each rank's samples.

    They are merged only at a result, since code may log on one rank alone.
    """

    def __init__(self) -> None:
        #: The samples that this rank has trained on.
        self.samples = 0
        self._samples_at: dict[str, int] = {}
        #: Each key's latest value, and the samples that it covers.
        self._latest: dict[str, tuple[Any, int]] = {}

    def add(self, logs: Mapping[str, Any], samples: int | None) -> None:
        """`samples` are those of the step that logs. Other values cover all since their last."""
        for key, value in plain(dict(logs)).items():
            since = self.samples - self._samples_at.get(key, 0)
            self._samples_at[key] = self.samples
            self._latest[key] = value, since if samples is None else samples

    def clear(self) -> None:
        self._latest = {}

    def take(self, comm: Lockstep) -> dict[str, Any]:
        """Collective. Each key's latest value, for the global batches."""
        logged = {key: value for key, (value, _) in self._latest.items()}
        ranks = comm.gather({key: each for key, each in self._latest.items() if is_number(each[0])})
        self.clear()
        for key in ranks[comm.rank]:
            counted = [rank[key] for rank in ranks if key in rank and rank[key][1]]
            if len({value for value, _ in counted}) > 1:
                total = sum(value * samples for value, samples in counted)
                logged[key] = total / sum(samples for _, samples in counted)
            elif counted:
                logged[key] = counted[0][0]
        return logged

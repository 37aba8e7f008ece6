"""Where a run stands in its data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tune_sgd.data.splitting import Cursor
from tune_sgd.errors import warn


@dataclass
class Position:
    """It counts samples as well as steps, so it outlasts a new batch size."""

    #: The epochs and the steps completed.
    epoch: int = 0
    global_step: int = 0
    #: The steps completed in this epoch.
    batch: int = 0
    cursor: Cursor = field(default_factory=Cursor)
    #: With data per rank, every rank's cursor as of the end of the last call.
    rank_cursors: list[Cursor] | None = None

    def end_batch(self, cursor: Cursor | None = None) -> None:
        """`cursor` is where the epoch stands after that batch, if it has moved."""
        self.batch += 1
        if cursor is not None:
            self.cursor = cursor

    def end_epoch(self) -> None:
        self.epoch += 1
        self.batch = 0
        self.cursor = Cursor()

    def skipped(self, num_steps: int | None, per_epoch: int | None) -> "Position":
        """Where training would be after `num_steps` more steps, or at the end of this epoch."""
        if not per_epoch and self.epoch:
            # A stream's length is known only from the epochs that it has been through.
            per_epoch = (self.global_step - self.batch) // self.epoch
        steps = num_steps or max(1, (per_epoch or 0) - self.batch)
        if per_epoch:
            epochs, batch = divmod(self.batch + steps, per_epoch)
        else:
            epochs, batch = (0, self.batch + steps) if num_steps else (1, 0)
        return Position(self.epoch + epochs, self.global_step + steps, batch)

    def state_dict(self) -> dict[str, Any]:
        counts = {"epoch": self.epoch, "global_step": self.global_step, "batch": self.batch}
        return counts | {"cursors": [tuple(each) for each in self.rank_cursors or [self.cursor]]}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any], rank: int, cursors: int) -> "Position":
        """`cursors` is how many this run has: one for each rank with data per rank, else one."""
        position = cls(state["epoch"], state["global_step"])
        if len(state["cursors"]) == cursors:
            saved = [Cursor(*cursor) for cursor in state["cursors"]]
            position.batch = state["batch"]
            position.cursor = saved[rank % cursors]
            position.rank_cursors = saved if cursors > 1 else None
        elif state["batch"] and not rank:
            warn(
                "With shard_data=False, a position inside an epoch does not carry over to another "
                "worker count, so the interrupted epoch starts again."
            )
        return position

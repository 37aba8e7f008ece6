"""Where a run stands in its data."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tune_sgd.replica.data.pieces import Cursor


@dataclass
class Position:
    #: The epochs and the steps completed.
    epoch: int = 0
    global_step: int = 0
    #: The steps completed in this epoch.
    batch: int = 0
    cursor: Cursor = field(default_factory=Cursor)
    #: With data per rank, every rank's cursor as of the end of the last call.
    rank_cursors: list[Cursor] | None = None

    def end_epoch(self) -> None:
        self.epoch += 1
        self.batch = 0
        self.cursor = Cursor()

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "global_step": self.global_step,
            "batch": self.batch,
            "cursors": [tuple(cursor) for cursor in self.rank_cursors or [self.cursor]],
        }

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any], rank: int, cursors: int) -> Position:
        """`cursors` is how many this run has: one for each rank with data per rank, else one."""
        position = cls(state["epoch"], state["global_step"])
        if len(state["cursors"]) == cursors:
            saved = [Cursor(*cursor) for cursor in state["cursors"]]
            position.batch = state["batch"]
            position.cursor = saved[rank % cursors]
            position.rank_cursors = saved if cursors > 1 else None
        elif state["batch"] and not rank:
            warnings.warn(
                "With shard_data=False, a position inside an epoch does not carry over to another "
                "worker count, so the interrupted epoch starts again.",
                stacklevel=1,
            )
        return position

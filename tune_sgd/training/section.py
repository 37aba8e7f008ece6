"""`CheckpointSection`: the field of a checkpoint in which a user's loop keeps its state."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from tune_sgd.checkpoint.attributes import checksum
from tune_sgd.checkpoint.encoding import decode, encode
from tune_sgd.distributed.communicator import Communicator
from tune_sgd.training.added_groups import AddedGroups
from tune_sgd.training.modes import in_eval_mode, set_eval_mode
from tune_sgd.training.state import FIELDS, TrainState

_T = TypeVar("_T")


class CheckpointSection:
    """Make it as the loop begins, when the optimizers are as the config built them."""

    def __init__(self, field: str, state: TrainState) -> None:
        self._field = field
        self._state = state
        self._groups = AddedGroups(state)

    def state_dict(self, wanted: bool, own: Mapping[str, Any]) -> dict[str, Any] | None:
        """Collective. A whole checkpoint, whose section also has the runner's `own` keys."""
        state = self._state
        checkpoint = state.state_dict(wanted, None)
        if checkpoint is None:
            return None
        checkpoint[self._field] = {
            **{name: checkpoint.pop(name) for name in (*FIELDS, "learned")},
            "in_eval_mode": in_eval_mode(state.strategy.models),
            "built_groups": self._groups.built,
            "last_result": encode(state.results.state_dict(), "The last result"),
            **own,
        }
        return checkpoint

    def load_state_dict(self, checkpoint: Mapping[str, Any], data_per_rank: bool = False) -> None:
        """Collective. Loads all but the runner's own keys."""
        state = self._state
        section = checkpoint[self._field]
        self._groups.restore(section)
        state.load_state_dict({**checkpoint, **section}, data_per_rank)
        set_eval_mode(state.strategy.models, section["in_eval_mode"])
        # Release 0.1.0 stored no moment for a function, whose position says the same.
        state.results.load_state_dict({"moment": state.moment} | decode(section["last_result"]))


def of_all_ranks(own: _T, comm: Communicator) -> list[_T]:
    """Collective. Each rank's value, or one for all if they are alike."""
    is_alike = comm.size == 1 or len(set(comm.gather(checksum(own)))) == 1
    return [own] if is_alike else comm.gather(own)


def of_this_rank(saved: Sequence[_T], comm: Communicator) -> _T:
    """Undoes `of_all_ranks`. On another number of ranks, all get rank 0's value."""
    return saved[comm.rank if len(saved) == comm.size else 0]

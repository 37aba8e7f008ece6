"""The field "function" of a checkpoint: what a loop needs to go on, beside the trained models."""

import zlib
from collections.abc import Mapping
from typing import Any

from tune_sgd.checkpoint.attributes import digest
from tune_sgd.checkpoint.encoding import decode, encode
from tune_sgd.errors import CheckpointError, warn
from tune_sgd.runners.function.loop import Loop
from tune_sgd.runners.function.prepared import Prepared
from tune_sgd.runners.function.results import Results
from tune_sgd.strategies.clipping import parameters_of
from tune_sgd.training.added_groups import AddedGroups
from tune_sgd.training.modes import in_eval_mode, set_eval_mode
from tune_sgd.training.state import FIELDS

FIELD = "function"
#: `trial.state`, and the states of the objects that are restored whole.
_Extras = tuple[Any, list[Any]]


class Section:
    """Made as the loop begins, when the objects are as the config built them."""

    def __init__(self, loop: Loop, results: Results) -> None:
        self._loop, self._results, self._prepared = loop, results, loop.prepared
        self._groups = AddedGroups(loop.prepared.state)
        self._built = [_checksums(state) for state in self._extras()[1]]
        #: The extras as this epoch began. The code at its top runs again after a resume inside it.
        self._at_top: _Extras | None = None

    def state_dict(self, wanted: bool) -> dict[str, Any] | None:
        """Collective."""
        loop, counts = self._loop, self._loop.reports.counts
        comm = self._prepared.comm.at("a checkpoint")
        ranks = comm.gather((counts.trained, counts.marks, self._prepared.state.position.cursor))
        if loop.batches is not None and loop.batches.loader.per_rank:
            self._prepared.state.position.rank_cursors = [cursor for *_, cursor in ranks]
        extras = self._of_all_ranks(self._extras())
        at_top = self._of_all_ranks(self._at_top) if loop.in_epoch and self._at_top else None
        if (state := self._prepared.state.state_dict(wanted, None)) is None:
            return None
        trained, models, changed = self._trained(), state["models"], state["changed_buffers"]
        state[FIELD] = {name: state.pop(name) for name in (*FIELDS, "learned")} | {
            "modules": [None if index in trained else each for index, each in enumerate(models)],
            "changed_buffers": changed,
            "in_eval_mode": in_eval_mode(self._prepared.strategy.models),
            "built_groups": self._groups.built,
            "other_classes": [type(each).__name__ for each in self._prepared.others],
            "built_others": self._built,
            "extras": extras,
            "extras_at_top": at_top,
            "was_left": loop.was_left,
            "counts": [rank[:2] for rank in ranks],
            "last_result": self._results.state_dict(),
        }
        # As `load_model` expects them: it is given the trained modules alone.
        state["models"] = [models[index] for index in trained]
        strategy = self._prepared.strategy
        originals = [strategy.models[index] for index in trained]
        state["inference"] = strategy.states_of_copies(self._prepared.inference, originals)
        state["changed_buffers"] = [
            f"{trained.index(int(owner))}:{name}"
            for owner, _, name in (key.partition(":") for key in changed)
            if int(owner) in trained
        ]
        return state

    def load(self, state: Mapping[str, Any]) -> None:
        """Collective."""
        saved, loop, comm = state[FIELD], self._loop, self._prepared.comm.at("a restore")
        classes = [type(each).__name__ for each in self._prepared.others]
        if classes != saved["other_classes"]:
            raise CheckpointError(
                f"it holds the state of {saved['other_classes']}, but this function prepares "
                f"{classes}. Prepare the same objects, in the same order"
            )
        trained = iter(state["models"])
        models = [next(trained) if each is None else each for each in saved["modules"]]
        self._groups.restore(saved)
        per_rank = loop.batches is not None and loop.batches.loader.per_rank
        self._prepared.state.load_state_dict({**state, **saved, "models": models}, per_rank)
        self._prepared.strategy.is_unsynced = False
        set_eval_mode(self._prepared.strategy.models, saved["in_eval_mode"])
        self._load_extras(_own_extras(saved["extras"], self._prepared))
        self._at_top = saved["extras_at_top"] and _own_extras(
            saved["extras_at_top"], self._prepared
        )
        loop.in_epoch, loop.was_left = self._at_top is not None, saved["was_left"]
        counts, loop.reports.pending = loop.reports.counts, {}
        if len(saved["counts"]) == comm.size:
            counts.trained, counts.marks = decode(saved["counts"][comm.rank])
        if loop.batches is not None:
            loop.batches.reopen()
        self._results.load_state_dict(saved["last_result"])

    def begin_epoch(self, is_resumed: bool) -> None:
        if is_resumed and self._at_top is not None:
            self._load_extras(self._at_top)
        else:
            self._at_top = self._extras()

    def warn_of_undone_mutations(self, state: Mapping[str, Any]) -> None:
        each = self._prepared.others, self._built, state[FIELD]["built_others"]
        for thing, built, saved in zip(*each, strict=True):
            keys = [key for key in built if built[key] != saved.get(key)]
            if keys and not self._prepared.comm.rank:
                warn(
                    f"The {type(thing).__name__} is restored whole, which undoes what this trial's "
                    f"config changed in it ({', '.join(keys[:5])}). Set that again at the top of "
                    "the loop, or leave it out of the object's state_dict()."
                )

    def _extras(self) -> _Extras:
        return encode(self._prepared.values, "trial.state", exact=True), [
            encode(each.state_dict(), f"{type(each).__name__}.state_dict()", exact=True)
            for each in self._prepared.others
        ]

    def _of_all_ranks(self, extras: _Extras) -> list[_Extras]:
        """Each rank's, or one for all if they are alike. A running total, for one, is not."""
        comm = self._prepared.comm
        is_alike = comm.size == 1 or len(set(comm.gather(_checksum(extras)))) == 1
        return [extras] if is_alike else comm.gather(extras)

    def _load_extras(self, extras: _Extras) -> None:
        _load_values(self._prepared.values, extras[0])
        for thing, state in zip(self._prepared.others, extras[1], strict=True):
            thing.load_state_dict(decode(state, thing.state_dict()))

    def _trained(self) -> list[int]:
        """The modules that an optimizer trains, as opposed to a teacher or a moving average."""
        strategy, trained = self._prepared.strategy, []
        left = {p for optimizer in strategy.optimizers for p in parameters_of(optimizer)}
        left = left or {parameter for parameter in strategy.parameters if parameter.requires_grad}
        for index, model in enumerate(strategy.models):
            if not left.isdisjoint(model.parameters()):
                trained.append(index)
                left.difference_update(model.parameters())
        return trained


def load_values(prepared: Prepared, state: Mapping[str, Any]) -> None:
    """Fills `trial.state`, before the function starts."""
    extras = state[FIELD]["extras"]
    if len(extras) not in (1, prepared.comm.size) and not prepared.comm.rank:
        warn("trial.state differed by rank, and the worker count has changed. All get rank 0's.")
    _load_values(prepared.values, _own_extras(extras, prepared)[0])


def _own_extras(ranks: list[_Extras], prepared: Prepared) -> _Extras:
    return ranks[prepared.comm.rank if len(ranks) == prepared.comm.size else 0]


def _load_values(values: dict[str, Any], saved: Any) -> None:
    for key, value in decode(saved, values).items():
        # In place, since the function may hold the list or dict in a variable too.
        old: Any = values.get(key)
        if type(old) is type(value) and isinstance(value, list | dict | set):
            old.clear()
            (old.extend if isinstance(value, list) else old.update)(value)
        else:
            values[key] = value


def _checksum(value: Any) -> int:
    return zlib.crc32(repr(digest(value)).encode())


def _checksums(state: Any) -> dict[str, int]:
    parts = state if isinstance(state, dict) else {"its state": state}
    return {str(key): _checksum(value) for key, value in parts.items()}

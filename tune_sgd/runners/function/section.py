"""The field "function" of a checkpoint: what a loop needs to go on, beside the trained models."""

from collections.abc import Mapping
from typing import Any

from tune_sgd.checkpoint.attributes import checksum
from tune_sgd.checkpoint.encoding import decode, encode
from tune_sgd.checkpoint.file import SavedConfig
from tune_sgd.errors import CheckpointError, warn
from tune_sgd.runners.function.loop import FunctionLoop, Seeds
from tune_sgd.runners.function.prepared import Prepared
from tune_sgd.runners.function.variables import Variables
from tune_sgd.strategies.clipping import parameters_of
from tune_sgd.training.section import CheckpointSection, of_all_ranks, of_this_rank

FIELD = "function"
#: `trial.state`, and the states of the objects that are restored whole.
_Extras = tuple[Any, list[Any]]


class FunctionSection:
    """Make it as the loop begins, when the objects are as the config built them."""

    def __init__(self, loop: FunctionLoop, config: SavedConfig) -> None:
        self._loop = loop
        self._prepared = loop.prepared
        self._run = loop.run
        self._config = config
        self._section = CheckpointSection(FIELD, loop.run.state)
        self._built = [_checksums(state) for state in self._extras()[1]]
        #: As `_built`, under the config of a checkpoint that has another.
        self._saved_built = self._built
        trained = [self._run.strategy.models[index] for index in self._trained()]
        inference = self._prepared.inference
        self._run.state.scored.begin(inference or trained, takes_copies=not inference)
        self.variables = Variables(loop.prepared, config)
        #: The extras as this epoch began. The code at its top runs again after a resume inside it.
        self._at_top: _Extras | None = None

    def state_dict(self, wanted: bool) -> dict[str, Any] | None:
        """Collective."""
        loop = self._loop
        counts = loop.reports.counts
        position = self._run.state.position
        comm = self._run.comm.at("a checkpoint")
        ranks = comm.gather((counts.trained, counts.marks, position.cursor))
        if loop.has_data_per_rank:
            position.rank_cursors = [cursor for *_, cursor in ranks]
        at_top = self._at_top if loop.in_epoch else None
        own = {
            "other_classes": self._other_classes(),
            "built_others": self._built,
            "extras": of_all_ranks(self._extras(), comm),
            "extras_at_top": at_top and of_all_ranks(at_top, comm),
            "variables": self.variables.state_dict(loop.in_epoch),
            "was_left": loop.was_left,
            "seeds": loop.seeds and tuple(loop.seeds),
            "counts": [rank[:2] for rank in ranks],
        }
        checkpoint = self._section.state_dict(wanted, own)
        if checkpoint is not None:
            self._set_untrained_aside(checkpoint)
            if self._prepared.values and "data" in (learned := checkpoint[FIELD]["learned"]):
                # A resumed function may build its data from `trial.state`.
                learned["data"] = [*learned["data"], *self._run.state.data.as_it_is_now()]
        return checkpoint

    def load(self, checkpoint: Mapping[str, Any]) -> None:
        """Collective."""
        saved = checkpoint[FIELD]
        loop = self._loop
        comm = self._run.comm.at("a restore")
        if self._other_classes() != saved["other_classes"]:
            raise CheckpointError(
                f"it holds the state of {saved['other_classes']}, but this function prepares "
                f"{self._other_classes()}. Prepare the same objects, in the same order"
            )
        trained = iter(checkpoint["models"])
        models = [next(trained) if each is None else each for each in saved["modules"]]
        self._section.load_state_dict({**checkpoint, "models": models}, loop.has_data_per_rank)
        self._run.strategy.is_unsynced = False
        self._run.state.scored.load(checkpoint.get("inference", []))
        if (checkpoint["config"], checkpoint["config_omitted"]) != self._config:
            self._saved_built = saved["built_others"]
        self._load_extras(of_this_rank(saved["extras"], comm))
        self._at_top = saved["extras_at_top"] and of_this_rank(saved["extras_at_top"], comm)
        loop.in_epoch = self._at_top is not None
        loop.was_left = saved["was_left"]
        loop.reports.take()
        if len(saved["counts"]) == comm.size:
            counts = loop.reports.counts
            counts.trained, counts.marks = decode(saved["counts"][comm.rank])
        if loop.batches is not None:
            loop.batches.reopen()

    def begin_epoch(self, is_resumed: bool) -> None:
        if is_resumed and self._at_top is not None:
            self._load_extras(self._at_top)
        else:
            self._at_top = self._extras()
        self.variables.begin_epoch()

    def warn_of_undone_mutations(self, checkpoint: Mapping[str, Any]) -> None:
        saved = checkpoint[FIELD]
        for index, thing in enumerate(self._prepared.others):
            keys = self._mutated_keys(index, saved["extras"][0][1][index])[1]
            if keys and not self._run.comm.rank:
                warn(
                    f"Training changed {', '.join(keys[:5])} of the {type(thing).__name__}, so "
                    "that is restored, although this trial's config starts it at another value. "
                    "Compute it from the config and the step instead."
                )

    def _set_untrained_aside(self, checkpoint: dict[str, Any]) -> None:
        """Leaves only the trained modules in the common fields, which `load_model` reads."""
        strategy = self._run.strategy
        trained = self._trained()
        models = checkpoint["models"]
        changed = checkpoint["changed_buffers"]
        checkpoint[FIELD] |= {
            "modules": [None if index in trained else each for index, each in enumerate(models)],
            "changed_buffers": changed,
        }
        checkpoint["models"] = [models[index] for index in trained]
        checkpoint["model_attributes"] = [checkpoint["model_attributes"][i] for i in trained]
        originals = [strategy.models[index] for index in trained]
        inference = strategy.states_of_copies(self._prepared.inference, originals)
        scored = self._run.state.scored.instead_of(
            self._prepared.inference or originals, inference or checkpoint["models"]
        )
        checkpoint["inference"] = scored or inference
        if inference:
            checkpoint["model_attributes"] = []
        checkpoint["changed_buffers"] = [
            f"{trained.index(int(owner))}:{name}"
            for owner, _, name in (key.partition(":") for key in changed)
            if int(owner) in trained
        ]

    def _other_classes(self) -> list[str]:
        return [type(each).__name__ for each in self._prepared.others]

    def _extras(self) -> _Extras:
        return encode(self._prepared.values, "trial.state", exact=True), [
            encode(each.state_dict(), f"{type(each).__name__}.state_dict()", exact=True)
            for each in self._prepared.others
        ]

    def _load_extras(self, extras: _Extras) -> None:
        _load_values(self._prepared.values, extras[0])
        for index, (thing, state) in enumerate(zip(self._prepared.others, extras[1], strict=True)):
            own = thing.state_dict()
            loaded = decode(state, own)
            for key in self._mutated_keys(index, state)[0]:
                loaded[key] = own[key]
            thing.load_state_dict(loaded)

    def _mutated_keys(self, index: int, state: Any) -> tuple[list[Any], list[Any]]:
        """Those that this config builds otherwise. Training has changed only the second list's."""
        built = self._built[index]
        before = self._saved_built[index]
        now = _checksums(state)
        keys = [key for key in built if built[key] != before.get(key)]
        own = state if isinstance(state, dict) else ()
        untouched = [key for key in keys if key in own and now[key] == before.get(key)]
        return untouched, [key for key in keys if key not in untouched]

    def _trained(self) -> list[int]:
        """The modules that an optimizer trains, as opposed to a teacher or a moving average."""
        strategy = self._run.strategy
        trained = []
        left = {p for optimizer in strategy.optimizers for p in parameters_of(optimizer)}
        left = left or {parameter for parameter in strategy.parameters if parameter.requires_grad}
        for index, model in enumerate(strategy.models):
            if not left.isdisjoint(model.parameters()):
                trained.append(index)
                left.difference_update(model.parameters())
        return trained


def load_values(prepared: Prepared, checkpoint: Mapping[str, Any]) -> None:
    """Fills `trial.state`, before the function starts."""
    extras = checkpoint[FIELD]["extras"]
    if len(extras) not in (1, prepared.comm.size) and not prepared.comm.rank:
        warn("trial.state differed by rank, and the worker count has changed. All get rank 0's.")
    _load_values(prepared.values, of_this_rank(extras, prepared.comm)[0])


def saved_seeds(checkpoint: Mapping[str, Any], config: SavedConfig) -> Seeds | None:
    """None under another config, where the function may seed itself with a mutated seed."""
    if not (seeds := checkpoint[FIELD].get("seeds")):
        return Seeds(checkpoint["seed"], checkpoint["seed"])
    return Seeds(*seeds) if (checkpoint["config"], checkpoint["config_omitted"]) == config else None


def _load_values(values: dict[str, Any], saved: Any) -> None:
    for key, value in decode(saved, values).items():
        # In place, since the function may hold the list or dict in a variable too.
        old: Any = values.get(key)
        if type(old) is type(value) and isinstance(value, list | dict | set):
            old.clear()
            (old.extend if isinstance(value, list) else old.update)(value)
        else:
            values[key] = value


def _checksums(state: Any) -> dict[str, int]:
    parts = state if isinstance(state, dict) else {"its state": state}
    return {str(key): checksum(value) for key, value in parts.items()}

"""What callbacks and modules keep in plain attributes, which frameworks do not save."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from tune_sgd.checkpoint.attributes import LearnedAttributes
from tune_sgd.errors import CheckpointError, warn
from tune_sgd.training.section import of_all_ranks, of_this_rank
from tune_sgd.training.state import TrainState

#: By name, an object and those of its attributes that are not to be saved.
Roots = Mapping[str, tuple[Any, Collection[str]]]


class Attributes:
    """Saves the attributes that have changed since it was made. They may differ by rank."""

    def __init__(self, state: TrainState, roots: Roots, others: Iterable[Any]) -> None:
        """`others` are objects that a root may refer to, but that are not its state."""
        strategy = state.strategy
        self._state = state
        self._names = state.names()
        modules = [module for model in strategy.models for module in model.modules()]
        others = [*others, *modules, *strategy.optimizers, *state.schedulers]
        others += [root for root, _ in roots.values()]
        state.module_values.leave_out(root for root, _ in roots.values())
        self._watched = {
            name: LearnedAttributes(root, others, self._names, skip)
            for name, (root, skip) in roots.items()
        }

    def state_dict(self) -> list[dict[str, Any]]:
        """Collective. Each rank's changed attributes, or one dict for all if they are alike."""
        changed = {name: each.changed(self._names) for name, each in self._watched.items()}
        return of_all_ranks({k: v for k, v in changed.items() if v}, self._state.strategy.comm)

    def load_state_dict(self, ranks: list[dict[str, Any]]) -> None:
        comm = self._state.strategy.comm
        if len(ranks) not in (1, comm.size) and self._state.position.batch and not comm.rank:
            warn(
                "The worker count has changed inside an epoch, so what the ranks had collected in "
                "it, such as a training metric's counts, goes on from rank 0's part alone."
            )
        for name, saved in of_this_rank(ranks, comm).items():
            lost = [self._load(name, path, value) for path, value in saved.items()]
            if any(lost) and not comm.rank:
                warn(f"Not all of the checkpoint is restored: {next(filter(None, lost))}.")

    def _load(self, name: str, path: Any, value: Any) -> str | None:
        if name not in self._watched:
            return None  # The config has dropped that callback.
        try:
            self._watched[name].load({path: value}, self._names)
        except CheckpointError as error:
            return str(error)
        return None


def by_class(objects: Iterable[Any]) -> Roots:
    """Names each object by its class, so that adding one of another class renames none."""
    roots: dict[str, tuple[Any, Collection[str]]] = {}
    for each in objects:
        name = type(each).__name__
        roots[f"{name} {sum(key.startswith(f'{name} ') for key in roots)}"] = each, ()
    return roots

"""What callbacks and modules keep in plain attributes, which frameworks do not save."""

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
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
        #: By label, the `state_dict` of an earlier moment.
        self.remembered: dict[str, list[dict[str, Any]]] = {}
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
        if (lost := self._load_all(of_this_rank(ranks, comm))) and not comm.rank:
            warn(f"Not all of the checkpoint is restored: {lost[0]}.")

    def remember(self, label: str) -> None:
        """Collective."""
        self.remembered[label] = copy.deepcopy(self.state_dict())

    @contextmanager
    def as_remembered(self, label: str) -> Iterator[None]:
        """Inside it, the attributes have the values that they had at `remember(label)`, if any."""
        then = of_this_rank(self.remembered.get(label, [{}]), self._state.strategy.comm)
        now = {
            name: copy.deepcopy(self._watched[name].current(then[name], self._names))
            for name in then.keys() & self._watched.keys()
        }
        self._load_all(then)
        yield
        self._load_all(now)

    def _load_all(self, saved: Mapping[str, Any]) -> list[str]:
        """Returns why each value that found no place did not."""
        lost = [self._load(name, *each) for name, own in saved.items() for each in own.items()]
        return [each for each in lost if each]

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

"""Plain values in a run of several ranks: where they are looked for, and whose a rank gets."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from tune_sgd.checkpoint.attributes import checksum
from tune_sgd.checkpoint.measuring import Weights
from tune_sgd.checkpoint.plain_values import Changes, Roots, Scene, lost_in, named
from tune_sgd.checkpoint.stateful import reachable
from tune_sgd.checkpoint.weights import bare_name
from tune_sgd.distributed.communicator import Communicator
from tune_sgd.errors import warn
from tune_sgd.strategies.base import Strategy
from tune_sgd.utils.configs import Path


def scene_of(roots: Roots, strategy: Strategy, saved: Sequence[Any]) -> Scene:
    """It leaves out the `saved` objects, the models, and the optimizers with what they hold."""
    weights: dict[str, torch.Tensor] = {}
    for index, model in enumerate(strategy.models):
        for prefix, module in model.named_modules():
            for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is not None and name not in _unsaved(module):
                    weights[f"{index}:{bare_name(f'{prefix}.{name}')}"] = tensor
    weights |= {f"loose:{n}": each for n, each in enumerate(strategy.loose_parameters())}
    held = [[getattr(each, "state", None), each.param_groups] for each in strategy.optimizers]
    objects = reachable([*saved, *strategy.models, *strategy.optimizers])
    left_out = set(map(id, _mutable_parts([*saved, *held, *objects])))
    return Scene(roots, Weights(strategy.models, weights), left_out)


def _unsaved(module: torch.nn.Module) -> Collection[str]:
    return vars(module).get("_non_persistent_buffers_set", ())  # type: ignore[no-any-return]


def _mutable_parts(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if not isinstance(value, int | float | str | tuple | None):
            yield value
        if isinstance(value, dict | list):
            yield from _mutable_parts(value.values() if isinstance(value, dict) else value)


def join_ranks(own: Changes, comm: Communicator) -> list[Changes]:
    """Collective. The changes that all ranks share, followed by each rank's others if any."""
    # After the loss of a replica, a survivor saves alone.
    if comm.size == 1 or comm.is_closed:
        return [own]
    first, *others = comm.gather({path: checksum(fields) for path, fields in own.items()})
    alike = {path for path in first if all(each.get(path) == first[path] for each in others)}
    shared = {path: fields for path, fields in own.items() if path in alike}
    if all(len(each) == len(alike) for each in (first, *others)):
        return [shared]
    return [shared, *comm.gather({path: own[path] for path in own if path not in alike})]


def own_changes(joined: Sequence[Changes], comm: Communicator) -> Changes:
    """Undoes `join_ranks`. On another number of ranks, all get rank 0's values."""
    shared, *ranks = joined
    return shared | (ranks[comm.rank if len(ranks) == comm.size else 0] if ranks else {})


def warn_of_gaps(
    joined: Sequence[Changes],
    start: Mapping[Path, Any],
    undone: Sequence[Path],
    comm: Communicator,
    fix: str,
) -> None:
    """Says which values a restore could not get right. `fix` says where to keep a large one."""
    if comm.rank:
        return
    if lost := lost_in(own_changes(joined, comm)):
        warn(
            f"Training changed {named(lost)}, which is too large for a checkpoint or no plain "
            f"value, and so is not restored. If later steps or results read it, {fix}."
        )
    if undone:
        warn(
            f"Training changed {named(undone)}, so it is restored, although this trial's config "
            "starts it at another value. Compute it from the config and the step instead."
        )
    _, *ranks = joined
    if len(ranks) not in (0, comm.size) and (own := [p for p in ranks[0] if p in start]):
        warn(f"{named(own)} differed by rank, and the worker count has changed. All get rank 0's.")

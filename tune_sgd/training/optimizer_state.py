"""Fitting a saved optimizer's state to an optimizer that another config may have built."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from tune_sgd.checkpoint.encoding import decode
from tune_sgd.errors import CheckpointError
from tune_sgd.strategies.clipping import parameters_of
from tune_sgd.utils import dtensors, meta_init

#: For each of an optimizer's groups, the names of the parameters.
GroupNames = list[list[str]]

# What an optimizer expects in its state once an option is on, but creates only in its first step.
_STATE_FOR_OPTION = {
    (torch.optim.Adam, "amsgrad"): "max_exp_avg_sq",
    (torch.optim.AdamW, "amsgrad"): "max_exp_avg_sq",
    (torch.optim.RMSprop, "centered"): "grad_avg",
    (torch.optim.RMSprop, "momentum"): "momentum_buffer",
}


def is_stock(instance: object) -> bool:
    """Whether the object's class is torch's own, so that its `state_dict` holds all its state."""
    return type(instance).__module__.startswith("torch.")


def has_own_layout(optimizer: Optimizer) -> bool:
    return not is_stock(optimizer) and type(optimizer).state_dict is not Optimizer.state_dict


def check_fit(optimizer: Optimizer, names: GroupNames, saved: Any, saved_names: GroupNames) -> None:
    """Raises if the groups have changed, and the saved state cannot be matched by parameter."""
    has_usual_layout = isinstance(saved, dict) and {"state", "param_groups"} <= saved.keys()
    if names != saved_names and not has_usual_layout:
        raise CheckpointError(
            f"{type(optimizer).__name__} has a state_dict() of its own layout, so its state fits "
            "only the parameter groups that it was saved with. Keep those out of the search"
        )


def fitted(optimizer: Optimizer, names: GroupNames, saved: Any, saved_names: GroupNames) -> Any:
    """A state_dict for `optimizer`, with the saved state of each of its parameters."""
    if has_own_layout(optimizer) and names == saved_names:
        return decode(saved, optimizer.state_dict())
    # Matched by name, since a config may regroup or freeze parameters.
    parameters = dict(zip(itertools.chain(*names), parameters_of(optimizer), strict=True))
    if any(map(dtensors.is_sharded, parameters.values())):
        # Skips `decode`, which would copy the whole state out of the file.
        numbers = _numbers(saved, saved_names)
        whole = saved["state"]
        own = {numbers[name]: p for name, p in parameters.items() if numbers.get(name) in whole}
        saved = {**saved, "state": {n: _held_like(whole[n], p) for n, p in own.items()}}
    else:
        saved = decode(saved)
    id_of = _numbers(saved, saved_names)
    states: dict[Any, Any] = {k: v for k, v in saved["state"].items() if isinstance(k, str)}
    groups = []
    count = itertools.count()
    for group, group_names in zip(optimizer.param_groups, names, strict=True):
        ids = [next(count) for _ in group_names]
        groups.append({**group, "params": ids})
        for number, name, parameter in zip(ids, group_names, group["params"], strict=True):
            if own := saved["state"].get(id_of.get(name)):
                states[number] = own
                for (kind, option), key in _STATE_FOR_OPTION.items():
                    if isinstance(optimizer, kind) and group[option] and key not in own:
                        own[key] = torch.zeros_like(parameter)
            elif type(optimizer) is torch.optim.Adagrad:
                # The one optimizer that creates its state as it is built.
                start = torch.full_like(parameter, group["initial_accumulator_value"])
                states[number] = {"step": torch.tensor(0.0), "sum": start}
    return {**saved, "state": states, "param_groups": groups}


def follow_models(optimizer: Optimizer) -> None:
    """Points the optimizer at the new parameters that sharding or materializing its model made."""
    for each in _inner_first(optimizer):
        for group in each.param_groups:
            for index, old in enumerate(group["params"]):
                new = meta_init.successor_of(old)
                if new is old:
                    continue
                group["params"][index] = new
                state = each.state.pop(old, None)
                if state and type(each) is torch.optim.Adagrad:
                    state["sum"] = torch.full_like(new, group["initial_accumulator_value"])
                    each.state[new] = state


def _numbers(saved: Any, saved_names: GroupNames) -> dict[str, int]:
    numbers = [number for group in saved["param_groups"] for number in group["params"]]
    return dict(zip(itertools.chain(*saved_names), numbers, strict=True))


def _held_like(state: Any, parameter: torch.Tensor) -> Any:
    """A parameter's saved state, sharded as the parameter is. Counters such as `step` are not."""
    return dtensors.map_tensors(
        lambda each: dtensors.sharded_like(each, parameter) if each.ndim else each.clone(), state
    )


@contextmanager
def keeping_options(optimizers: list[Optimizer]) -> Iterator[None]:
    """Undoes what `load_state_dict`, inside the block, does to the user's own optimizer classes.

    Loading brings back the saved options. It also replaces `param_groups` and `state`, which cuts a
    wrapper off from its inner optimizer.
    """
    family = [each for outer in optimizers if not is_stock(outer) for each in _inner_first(outer)]
    before = [(each.param_groups, each.state, [*map(dict, each.param_groups)]) for each in family]
    yield
    for optimizer, (groups, state, options) in zip(family, before, strict=True):
        if optimizer.state is not state:
            loaded: Mapping[Any, Any] = dict(optimizer.state)
            state.clear()
            state.update(loaded)
            optimizer.state = state
        for group, own in zip(groups, options, strict=True):
            group.update(own)
        if optimizer.param_groups is not groups:
            optimizer.param_groups = groups


def _inner_first(optimizer: Optimizer) -> list[Optimizer]:
    inner = [value for value in vars(optimizer).values() if isinstance(value, Optimizer)]
    return [*(each for one in inner for each in _inner_first(one)), optimizer]

"""Initializing a model that was built on the meta device, one module at a time."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from tune_sgd.errors import SettingsError, warn
from tune_sgd.utils.seeding import derive_seed, isolated_rng

#: For each parameter and buffer, the modules that hold it, each with its name there.
Holders = dict[torch.Tensor, list[tuple[nn.Module, str]]]


class _Replaced(nn.Parameter):
    """A parameter that has left its model. Using it would silently train or clip nothing."""

    successor: nn.Parameter

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> Any:
        raise SettingsError(
            "This parameter was taken from its model before the model was sharded or left the meta "
            "device, which gave it new ones. Read model.parameters() where you use them, and keep "
            "no parameter in a plain list."
        )


def successor_of(parameter: torch.Tensor) -> torch.Tensor:
    return parameter.successor if isinstance(parameter, _Replaced) else parameter


def retire(old: torch.Tensor, successor: torch.Tensor) -> None:
    """Makes any later use of the replaced parameter `old` raise."""
    if isinstance(old, nn.Parameter):
        old.__class__ = _Replaced
        vars(old)["successor"] = successor


def holders_of(model: nn.Module) -> Holders:
    holders: Holders = {}
    for module in model.modules():
        for name, tensor in itertools.chain(module._parameters.items(), module._buffers.items()):
            if tensor is not None:
                holders.setdefault(tensor, []).append((module, name))
    return holders


def put(holders: Holders, old: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """Puts `values` in each place of `old`, so that tied weights stay tied."""
    if isinstance(old, nn.Parameter) and values is not old:
        values = nn.Parameter(values, old.requires_grad)
    for module, name in holders[old]:
        setattr(module, name, values)
    return values


def draw_seed(model: nn.Module) -> int | None:
    """A seed for `first_values`. None, without a draw, if nothing is on the meta device."""
    if not any(tensor.is_meta for tensor in holders_of(model)):
        return None
    return int(torch.randint(2**62, (), device="cpu"))


def materialize(model: nn.Module) -> None:
    """Gives all tensors that are on the meta device their first values, on the CPU."""
    holders = holders_of(model)
    for old, values in list(first_values(model, draw_seed(model))):
        retire(old, put(holders, old, values))


def first_values(model: nn.Module, seed: int | None) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each meta tensor with its values, which depend on the seed and its module's name alone."""
    if seed is None:
        return
    holders = holders_of(model)
    # A parent's `reset_parameters` must not reach the weights that are real, such as pretrained.
    real = {old: torch.empty_like(old, device="meta") for old in holders if not old.is_meta}
    first_held: dict[nn.Module, list[torch.Tensor]] = {}
    for old in (old for old in holders if old.is_meta):
        first_held.setdefault(holders[old][0][0], []).append(old)
    # How often the constructor wrote to each tensor. Fewer writes below mean that some were lost.
    writes = {old: old._version for old in holders}
    lost: list[str] = []
    with _holding(holders, real):
        for prefix, module in model.named_modules():
            own = first_held.get(module)
            if not own:
                continue
            with _holding(holders, {old: _unset_like(old) for old in own}):
                with isolated_rng(derive_seed(seed, prefix)), torch.no_grad():
                    _reset(model, prefix)
                made = {old: getattr(module, holders[old][0][1]).detach() for old in own}
            for old, values in made.items():
                name = f"{prefix}.{holders[old][0][1]}".lstrip(".")
                _check_set(name, values)
                # The 1 is the write that `_unset_like` itself made.
                if values._version - 1 < writes[old] and len(holders[old]) == 1:
                    lost.append(name)
                yield old, values
    if lost:
        warn(
            f"The model is on the meta device, and its constructor seems to initialize {lost[0]} "
            "outside reset_parameters() and _init_weights(module), which is lost. Move that "
            "code into one of those methods."
        )


@contextmanager
def _holding(holders: Holders, others: Mapping[torch.Tensor, torch.Tensor]) -> Iterator[None]:
    """Inside the block, the model holds each value of `others` in place of its key."""
    for old, values in others.items():
        put(holders, old, values)
    try:
        yield
    finally:
        for old in others:
            put(holders, old, old)


def _unset_like(tensor: torch.Tensor) -> torch.Tensor:
    """A CPU tensor with all bits set, which is NaN in every floating-point type."""
    values = torch.full((tensor.nbytes,), 255, dtype=torch.uint8, device="cpu")
    empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return empty.set_(values.untyped_storage(), 0, tensor.shape)  # type: ignore[call-overload,no-any-return]


def _reset(model: nn.Module, prefix: str) -> None:
    """Runs the initializers of a module, and then those of each module around it."""
    parts = prefix.split(".") if prefix else []
    chain = [model.get_submodule(".".join(parts[:n])) for n in range(len(parts), -1, -1)]
    for depth, module in enumerate(chain):
        for name in ("reset_parameters", "_reset_parameters"):
            getattr(module, name, lambda: None)()
        # Without PEFT's own initializer, an adapter would not start at zero.
        if reset_adapter := getattr(type(module), "reset_lora_parameters", None):
            for adapter in module.active_adapters:  # type: ignore[union-attr]
                reset_adapter(module, adapter, True)
        # The convention of transformers and timm: an outer module initializes those inside it.
        outer = next((each for each in chain[depth:] if hasattr(each, "_init_weights")), None)
        if outer is not None:
            outer._init_weights(module)  # type: ignore[operator]


def _check_set(name: str, values: torch.Tensor) -> None:
    if values.is_floating_point() or values.is_complex():
        is_unset = bool(values.isnan().any())
    else:
        is_unset = bool(values.numel() and (values.reshape(-1).view(torch.uint8) == 255).all())
    if is_unset:
        raise SettingsError(
            f"{name} is on the meta device, and nothing gives it values. Set them in a method "
            "reset_parameters() of its module, or create it with device='cpu'."
        )

"""A model's weights as a checkpoint holds them."""

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from tune_sgd.checkpoint import frozen
from tune_sgd.checkpoint.encoding import decode, encode
from tune_sgd.errors import CheckpointError
from tune_sgd.utils import dtensors

Weights = Sequence[Mapping[str, Any]]


def bare_name(name: str) -> str:
    """The name that a parameter or buffer has when no part of its model is compiled."""
    return name.replace("_orig_mod.", "")


def state_of(model: nn.Module, keep_vars: bool = False) -> dict[str, Any]:
    # Not every module's own `state_dict` takes that keyword.
    state = model.state_dict(keep_vars=True) if keep_vars else model.state_dict()
    return {bare_name(key): value for key, value in state.items()}


def weights_of(model: nn.Module, built: frozen.Digests | None = None) -> dict[str, Any]:
    """The model's encoded weights, without the frozen ones that still match `built`."""
    weights = frozen.without_backbone(state_of(model, True), built) if built else state_of(model)
    return dict(encode(weights, "The model's state_dict()"))


def has_backbone_of(models: Sequence[nn.Module], saved: Weights) -> bool:
    """Whether the models hold exactly the frozen weights that the checkpoint leaves out."""
    pairs = zip(models, saved, strict=False)
    return not any(frozen.KEY in w and frozen.differing(state_of(m, True), w) for m, w in pairs)


def check_weights(
    models: Sequence[nn.Module], saved: Weights, changed: Collection[str] = ()
) -> None:
    """Raises unless `load_weights` will fit, so that a refusal comes before anything changes.

    `changed` names the buffers, as "0:name", whose shapes training has changed.
    """
    if len(models) != len(saved):
        raise CheckpointError(f"it holds {len(saved)} models, but this run has {len(models)}")
    for index, (model, weights) in enumerate(zip(models, saved, strict=True)):
        own = state_of(model, frozen.KEY in weights)
        free = _free_buffers(model, index, changed)
        names = {key: None for key in (*weights, *weights.get(frozen.KEY, ())) if key != frozen.KEY}
        fixed = [key for key in own if key not in free]
        faults = [f"{key} is missing" for key in fixed if key not in names]
        faults += [f"{k} is not in the model" for k in names if k not in own and k not in free]
        for key in fixed:
            found = weights.get(key)
            if isinstance(found, torch.Tensor) and found.shape != own[key].shape:
                faults.append(f"{key} has shape {tuple(found.shape)}, not {tuple(own[key].shape)}")
        if faults:
            more = f" and {len(faults) - 3} more" if len(faults) > 3 else ""
            raise CheckpointError(
                f"it is of another architecture ({'; '.join(faults[:3])}{more}). Use the "
                "model_creator and config that it was saved with"
            )
        for key in _quantization_keys(model, own):
            if not torch.equal(own[key].cpu(), weights[key].cpu()):
                raise CheckpointError(
                    f"its {key} is not the model's, and cannot be loaded. Build the model on the "
                    "same backbone: the same pretrained files and quantization"
                )
        if others := frozen.differing(own, weights):
            raise CheckpointError(
                f"it leaves out its frozen weights, and {len(others)} of them are not as they were "
                f"built then, starting with {others[0]}. Build the model on the same backbone: the "
                "same pretrained files, dtype and random draws"
            )


def load_weights(
    models: Sequence[nn.Module], saved: Weights, changed: Collection[str] = ()
) -> None:
    for index, (model, weights) in enumerate(zip(models, saved, strict=True)):
        device = next(model.parameters(), torch.empty(0)).device
        for key, (module, name) in _free_buffers(model, index, changed).items():
            buffer = weights[key].to(device, copy=True) if key in weights else None
            module.register_buffer(name, buffer)
        # The model's own state_dict is filled, since modules read its version metadata on loading.
        state = model.state_dict()
        for key in (key for key in state if bare_name(key) not in weights.get(frozen.KEY, ())):
            value = weights[bare_name(key)]
            own = state[key]
            if dtensors.is_sharded(own):
                dtensors.local(own).copy_(dtensors.own_rows(value, own))
            else:
                state[key] = value if isinstance(value, torch.Tensor) else decode(value, own)
        for key in _quantization_keys(model, state):
            del state[key]
        model.load_state_dict(state)


def _quantization_keys(model: nn.Module, keys: Iterable[str]) -> list[str]:
    """Keys under a parameter, such as "weight.absmax". bitsandbytes writes but never reads them."""
    names = {bare_name(name) for name, _ in model.named_parameters(remove_duplicate=False)}
    owners = (
        (key, itertools.accumulate(bare_name(key).split(".")[:-1], "{}.{}".format)) for key in keys
    )
    return [key for key, prefixes in owners if not names.isdisjoint(prefixes)]


def _free_buffers(
    model: nn.Module, index: int, changed: Collection[str]
) -> dict[str, tuple[nn.Module, str]]:
    """The buffers that take their shape from the checkpoint, each with its owner and own name."""
    free: dict[str, tuple[nn.Module, str]] = {}
    wanted = [key.partition(":")[2] for key in changed if key.startswith(f"{index}:")]
    for prefix, module in model.named_modules():
        prefix = bare_name(f"{prefix}.").lstrip(".")
        names = [key[len(prefix) :] for key in wanted if key.startswith(prefix)]
        # Format 1 does not list them, but quantization's observers are known to resize theirs.
        if type(module).__module__.startswith("torch.ao.quantization"):
            names += module._buffers.keys() - module._non_persistent_buffers_set
        free |= {prefix + name: (module, name) for name in names if "." not in name}
    return free

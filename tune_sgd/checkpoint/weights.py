"""A model's weights as a checkpoint holds them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from tune_sgd.checkpoint.encoding import decode, encode
from tune_sgd.errors import CheckpointError

Weights = Sequence[Mapping[str, Any]]


def bare_name(name: str) -> str:
    """The name that a parameter or buffer has when no part of its model is compiled."""
    return name.replace("_orig_mod.", "")


def weights_of(model: nn.Module) -> dict[str, Any]:
    weights = {bare_name(key): value for key, value in model.state_dict().items()}
    return dict(encode(weights, "The model's state_dict()"))


def check_weights(
    models: Sequence[nn.Module], saved: Weights, changed: Collection[str] = ()
) -> None:
    """Raises unless `load_weights` will fit, so that a refusal comes before anything changes.

    `changed` names the buffers, as "0:name", whose shapes training has changed.
    """
    if len(models) != len(saved):
        raise CheckpointError(f"it holds {len(saved)} models, but this run has {len(models)}")
    for index, (model, weights) in enumerate(zip(models, saved, strict=True)):
        own = {bare_name(key): value for key, value in model.state_dict().items()}
        free = _free_buffers(model, index, changed)
        faults = [f"{key} is missing" for key in own if key not in weights and key not in free]
        faults += [
            f"{key} is not in the model" for key in weights if key not in own and key not in free
        ]
        for key in (key for key in own if key not in free):
            if (
                isinstance(found := weights.get(key), torch.Tensor)
                and found.shape != own[key].shape
            ):
                faults.append(f"{key} has shape {tuple(found.shape)}, not {tuple(own[key].shape)}")
        if faults:
            more = f" and {len(faults) - 3} more" if len(faults) > 3 else ""
            raise CheckpointError(
                f"it is of another architecture ({'; '.join(faults[:3])}{more}). Use the "
                "model_creator and config that it was saved with"
            )


def load_weights(
    models: Sequence[nn.Module], saved: Weights, changed: Collection[str] = ()
) -> None:
    for index, (model, weights) in enumerate(zip(models, saved, strict=True)):
        device = next(model.parameters(), torch.empty(0)).device
        for key, (module, name) in _free_buffers(model, index, changed).items():
            module.register_buffer(
                name, weights[key].to(device, copy=True) if key in weights else None
            )
        # Filled in place, since it carries the versions that modules read as they load.
        state = model.state_dict()
        for key in state:
            value = weights[bare_name(key)]
            state[key] = value if isinstance(value, torch.Tensor) else decode(value, state[key])
        model.load_state_dict(state)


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

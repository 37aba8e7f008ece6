"""A model's weights as a checkpoint holds them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from tune_sgd.checkpoint.encoding import decode, encode
from tune_sgd.errors import CheckpointError


def bare_name(name: str) -> str:
    """The name that a parameter or buffer has when no part of its model is compiled."""
    return name.replace("_orig_mod.", "")


def weights_of(model: nn.Module) -> dict[str, Any]:
    weights = {bare_name(key): value for key, value in model.state_dict().items()}
    return dict(encode(weights, "The model's state_dict()"))


def check_weights(models: Sequence[nn.Module], saved: Sequence[Mapping[str, Any]]) -> None:
    """Raises unless `load_weights` will fit, so that a refusal comes before anything changes."""
    if len(models) != len(saved):
        raise CheckpointError(f"it holds {len(saved)} models, but this run has {len(models)}")
    for model, weights in zip(models, saved, strict=True):
        own = {bare_name(key): value for key, value in model.state_dict().items()}
        faults = [f"{key} is missing" for key in own if key not in weights]
        faults += [f"{key} is not in the model" for key in weights if key not in own]
        for key, value in own.items():
            if isinstance(found := weights.get(key), torch.Tensor) and found.shape != value.shape:
                faults.append(f"{key} has shape {tuple(found.shape)}, not {tuple(value.shape)}")
        if faults:
            more = f" and {len(faults) - 3} more" if len(faults) > 3 else ""
            raise CheckpointError(
                f"it is of another architecture ({'; '.join(faults[:3])}{more}). Use the "
                "model_creator and config that it was saved with"
            )


def load_weights(models: Sequence[nn.Module], saved: Sequence[Mapping[str, Any]]) -> None:
    for model, weights in zip(models, saved, strict=True):
        # Filled in place, since it carries the versions that modules read as they load.
        state = model.state_dict()
        for key in state:
            value = weights[bare_name(key)]
            state[key] = value if isinstance(value, torch.Tensor) else decode(value)
        model.load_state_dict(state)

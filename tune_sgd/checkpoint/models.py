"""Building the user's model from a checkpoint."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import nn

from tune_sgd.checkpoint.encoding import decode
from tune_sgd.checkpoint.file import read
from tune_sgd.checkpoint.plain_values import set_attributes
from tune_sgd.checkpoint.weights import check_weights, load_weights
from tune_sgd.errors import CheckpointError
from tune_sgd.utils import meta_init
from tune_sgd.utils.configs import copy_groups, given_config, overlaid
from tune_sgd.utils.files import CHECKPOINT_FILE
from tune_sgd.utils.guarded_config import GuardedConfig
from tune_sgd.utils.seeding import isolated_rng

Creator = Callable[[dict[str, Any]], Any]


def load_model(
    path: str | os.PathLike[str] | Any,
    model_creator: Callable[[dict[str, Any]], Any],
    config: Mapping[str, Any] | None = None,
) -> Any:
    """Builds the model or models that a checkpoint holds, on the CPU and in eval mode.

    Args:
        path: A file from `PyTorchTrainer.save`, or a trial's `Checkpoint` or its folder.
        model_creator: Called with the config that the checkpoint was trained with.
        config: Laid over that config. Needed for hyperparameters that a checkpoint cannot
            hold, such as classes and functions.
    """
    if hasattr(path, "as_directory"):
        with path.as_directory() as directory:
            return load_model(directory, model_creator, config)
    if not isinstance(path, str | os.PathLike):
        raise CheckpointError(f"load_model needs a path or a Tune Checkpoint, but got {path!r}.")
    file = Path(path).expanduser()
    file = file / CHECKPOINT_FILE if file.is_dir() else file
    return model_from(file, str(path), model_creator, config)


def model_from(
    source: Path | bytes, name: str, model_creator: Creator, config: Mapping[str, Any] | None
) -> Any:
    """As `load_model`, from a file or its bytes. `name` stands for the checkpoint in errors."""
    try:
        state = read(source)
        if "script" in state:
            raise CheckpointError("a script saves its own model, which is in best_folder()")
        full = overlaid(dict(decode(state["config"])), copy_groups(dict(config or {})))
        if withheld := set(state["config_omitted"]) - full.keys():
            full = GuardedConfig(full, withheld, _not_kept)
        return build_model(model_creator, state, full)
    except CheckpointError as error:
        raise CheckpointError(f"Cannot load {name}: {error}.") from error


def build_model(model_creator: Creator, state: Mapping[str, Any], config: dict[str, Any]) -> Any:
    """What `model_creator` returns, with the weights of `state`, on the CPU and in eval mode."""
    # Seeded as it was in training, for random tensors that a model keeps outside its state.
    with isolated_rng(state["seed"]):
        built = given_config(model_creator)(config)
        if not isinstance(built, nn.Module):
            built = getattr(built, "model", built)  # The creator may return a framework's trainer.
        models = list(built) if isinstance(built, list | tuple) else [built]
        if not all(isinstance(model, nn.Module) for model in models):
            raise CheckpointError(f"model_creator returned a {type(built).__name__}, not a module")
        for model in models:
            meta_init.materialize(model)
    weights = state.get("inference") or state["models"]
    check_weights(models, weights, state.get("changed_buffers", ()))
    load_weights(models, weights, state.get("changed_buffers", ()))
    for model, attributes in zip(models, state.get("model_attributes", ()), strict=False):
        set_attributes(model, attributes)
    for model in models:
        model.cpu().eval()
    return built


def _not_kept(key: str) -> Exception:
    return CheckpointError(
        f"model_creator reads {key!r}, which a checkpoint cannot hold. Pass config={{{key!r}: ...}}"
    )

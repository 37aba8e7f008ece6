"""Reading and writing the checkpoint file. docs/checkpoints.rst describes its format."""

from __future__ import annotations

import collections
import io
import os
import pickle
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import nn

from tune_sgd.errors import CheckpointError
from tune_sgd.files import CHECKPOINT_FILE
from tune_sgd.guarded_config import GuardedConfig
from tune_sgd.seeding import isolated_rng

FORMAT_KEY = "tune_sgd_format"
FORMAT_VERSION = 1

_FIELDS = {"models", "seed", "config", "config_omitted", "diverged", "metric_keys"}
#: A Composer trial's checkpoint has "composer" in their place.
_TRAINER_FIELDS = {
    *("optimizers", "optimizer_classes", "optimizer_parameters", "schedulers", "schedule"),
    *("scaler", "operator", "position"),
}
_ARRAY_KEY = "tune_sgd_ndarray"
_SCALARS = (type(None), bool, int, float, str, bytes)


def storable(value: Any, where: str, tensors: bool = True) -> Any:
    """`value` in types that `torch.load(weights_only=True)` accepts, with tensors on the CPU."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, np.generic):
        return storable(value.item(), where)
    if tensors and isinstance(value, torch.Tensor):
        return value.detach().cpu()
    if tensors and isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return {_ARRAY_KEY: torch.from_numpy(value.copy())}
    if isinstance(value, Mapping):
        items = {
            storable(key, where): storable(item, f"{where}[{key!r}]", tensors)
            for key, item in value.items()
        }
        return collections.Counter(items) if type(value) is collections.Counter else items
    for kind in (list, tuple, set):
        if isinstance(value, kind):
            return kind(storable(item, f"an item of {where}", tensors) for item in value)
    raise CheckpointError(
        f"{where} is a {type(value).__name__}, which a checkpoint cannot hold. Use tensors, "
        "arrays, numbers and strings, in lists and dicts."
    )


def revived(value: Any) -> Any:
    """Undoes `storable`. Tensors are copied, so that nothing keeps the file mapped."""
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, dict):
        if _ARRAY_KEY in value:
            return value[_ARRAY_KEY].numpy().copy()
        return type(value)({key: revived(item) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return type(value)(revived(item) for item in value)
    return value


def split_config(config: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The hyperparameters that a checkpoint keeps, and the names of those that it cannot."""
    kept, omitted = {}, []
    for key, value in config.items():
        try:
            kept.update(storable({key: value}, "config", tensors=False))
        except CheckpointError:
            omitted.append(str(key))
    return kept, omitted


def bare_name(name: str) -> str:
    """The name that a parameter or buffer has when no part of its model is compiled."""
    return name.replace("_orig_mod.", "")


def weights_of(model: nn.Module) -> dict[str, Any]:
    weights = {bare_name(key): value for key, value in model.state_dict().items()}
    return dict(storable(weights, "The model's state_dict()"))


def check_weights(models: Sequence[nn.Module], saved: Sequence[Mapping[str, Any]]) -> None:
    """Raises unless `load_weights` will fit, so that a refusal comes before anything changes."""
    if len(models) != len(saved):
        raise CheckpointError(f"it holds {len(saved)} models, but this run has {len(models)}")
    for model, weights in zip(models, saved, strict=True):
        own = {bare_name(key): value for key, value in model.state_dict().items()}
        faults = [f"{key} is missing" for key in own if key not in weights]
        faults += [f"{key} is not in the model" for key in weights if key not in own]
        faults += [
            f"{key} has shape {tuple(weights[key].shape)}, not {tuple(value.shape)}"
            for key, value in own.items()
            if isinstance(weights.get(key), torch.Tensor) and weights[key].shape != value.shape
        ]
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
            state[key] = value if isinstance(value, torch.Tensor) else revived(value)
        model.load_state_dict(state)


def write(state: Mapping[str, Any], target: str | IO[bytes]) -> None:
    try:
        torch.save(state, target)
    except (OSError, RuntimeError) as error:
        raise CheckpointError(f"writing failed, as it does on a full disk ({error})") from error


def read(source: str | os.PathLike[str] | bytes) -> dict[str, Any]:
    """A checkpoint's content. The message of a `CheckpointError` gives the cause alone."""
    file = io.BytesIO(source) if isinstance(source, bytes) else os.fspath(source)
    try:
        state = torch.load(file, map_location="cpu", weights_only=True, mmap=isinstance(file, str))
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise CheckpointError(str(error.strerror).lower()) from error
    except pickle.UnpicklingError as error:
        raise CheckpointError("it is damaged, or not a tune_sgd checkpoint") from error
    except Exception as error:
        raise CheckpointError("it is truncated, damaged, or not a tune_sgd checkpoint") from error
    if not isinstance(state, dict) or not isinstance(state.get(FORMAT_KEY), int):
        raise CheckpointError(
            "it is not a tune_sgd checkpoint. Load other weights inside model_creator"
        )
    if state[FORMAT_KEY] > FORMAT_VERSION:
        raise CheckpointError(
            f"it has format {state[FORMAT_KEY]}, newer than the format {FORMAT_VERSION} that this "
            "version reads. Upgrade tune_sgd"
        )
    if missing := (_FIELDS if "composer" in state else _FIELDS | _TRAINER_FIELDS) - state.keys():
        raise CheckpointError(f"it is damaged: it lacks {', '.join(sorted(missing))}")
    return state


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
    return model_from(
        file / CHECKPOINT_FILE if file.is_dir() else file, str(path), model_creator, config
    )


def model_from(
    source: Path | bytes,
    name: str,
    model_creator: Callable[..., Any],
    config: Mapping[str, Any] | None,
) -> Any:
    try:
        state = read(source)
        full = {**state["config"], **(config or {})}
        if withheld := set(state["config_omitted"]) - full.keys():
            full = GuardedConfig(full, withheld, _not_kept)
        return build_model(model_creator, state["models"], state["seed"], full)
    except CheckpointError as error:
        raise CheckpointError(f"Cannot load {name}: {error}.") from error


def build_model(
    model_creator: Callable[..., Any],
    weights: Sequence[Mapping[str, Any]],
    seed: int,
    config: dict[str, Any],
) -> Any:
    """What `model_creator` returns, with these weights, on the CPU and in eval mode."""
    # Seeded as it was in training, for random tensors that a model keeps outside its state.
    with isolated_rng(seed):
        built = model_creator(config)
    models = list(built) if isinstance(built, list | tuple) else [built]
    if not all(isinstance(model, nn.Module) for model in models):
        raise CheckpointError(f"model_creator returned a {type(built).__name__}, not a module")
    check_weights(models, weights)
    load_weights(models, weights)
    for model in models:
        model.cpu().eval()
    return built


def _not_kept(key: str) -> Exception:
    return CheckpointError(
        f"model_creator reads {key!r}, which a checkpoint cannot hold. Pass config={{{key!r}: ...}}"
    )

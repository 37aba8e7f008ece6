"""Reading and writing the file. It has the common fields, and one runner's section."""

import io
import os
import pickle
from collections.abc import Collection, Mapping
from typing import IO, Any

import torch

from tune_sgd.checkpoint.encoding import split_config
from tune_sgd.errors import CheckpointError

FORMAT_KEY = "tune_sgd_format"
FORMAT_VERSION = 1
COMMON_FIELDS = ("models", "seed", "config", "config_omitted", "diverged", "metric_keys")


def common_fields(
    models: list[Any], seed: int, config: Mapping[str, Any], diverged: bool, keys: Collection[str]
) -> dict[str, Any]:
    kept, omitted = split_config(config)
    values = models, seed, kept, omitted, diverged, list(keys)
    return {FORMAT_KEY: FORMAT_VERSION, **dict(zip(COMMON_FIELDS, values, strict=True))}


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
    require(state, COMMON_FIELDS)
    return state


def require(state: Mapping[str, Any], fields: Collection[str]) -> None:
    if missing := set(fields) - state.keys():
        raise CheckpointError(f"it is damaged: it lacks {', '.join(sorted(missing))}")

"""Reading and writing a checkpoint file, which has the common fields and one runner's section."""

import io
import os
import pickle
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any

import torch

from tune_sgd.errors import CheckpointError

FORMAT_KEY = "tune_sgd_format"
FORMAT_VERSION = 3
COMMON_FIELDS = ("models", "seed", "config", "config_omitted", "diverged", "metric_keys")

#: The fields that came after format 1. Readers must allow for files that lack them.
OPTIONAL_FIELDS = ("changed_buffers", "learned", "inference", "model_attributes")
#: The hyperparameters as `split_config` gives them.
SavedConfig = tuple[dict[str, Any], list[str]]


def common_fields(
    models: list[Any], seed: int, config: SavedConfig, diverged: bool, keys: Collection[str]
) -> dict[str, Any]:
    """The format number, and the fields that every kind of runner writes."""
    values = models, seed, *config, diverged, list(keys)
    return {FORMAT_KEY: FORMAT_VERSION, **dict(zip(COMMON_FIELDS, values, strict=True))}


def write(state: Mapping[str, Any], target: str | IO[bytes]) -> None:
    with writing():
        torch.save(state, target)


@contextmanager
def writing() -> Iterator[None]:
    """Turns a failed write inside the block into a `CheckpointError`."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        raise CheckpointError(f"writing failed, as it does on a full disk ({error})") from error


def read(source: str | os.PathLike[str] | bytes) -> dict[str, Any]:
    """A checkpoint's content. An error's message gives only the cause: callers name the file."""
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

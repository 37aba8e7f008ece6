"""Checking what the user gives to `Trainer` and to `fit`, and filling in a trial's defaults."""

import datetime
import inspect
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from tune_sgd.distributed.communicator import Communicator
from tune_sgd.errors import SettingsError
from tune_sgd.settings.checks import check_dict, refuse

_DDP_NAMES = ("auto", "ddp", "ddp_find_unused_parameters_true", "ddp_find_unused_parameters_false")
_ACCELERATORS = {"cpu": ("auto", "cpu"), "cuda": ("auto", "gpu", "cuda")}


def trainer_keywords(
    given: Any, package: ModuleType, comm: Communicator, workers: int, folder: str
) -> dict[str, Any]:
    """The Trainer's keywords, except `strategy`. `workers` is the setting `num_workers`."""
    keywords = check_dict("trainer_config", given)
    known = inspect.signature(package.Trainer.__init__).parameters
    for name in keywords.keys() - known.keys():
        raise refuse(f"trainer_config's {name}", keywords[name], "Trainer has no such keyword.")
    for name, fix in _faults(keywords, package, comm, workers).items():
        raise refuse(f"trainer_config's {name}", keywords[name], fix)
    keywords.pop("strategy", None)
    callbacks = _as_list(keywords.get("callbacks"))
    defaults = {
        "logger": False,
        "enable_autolog_hparams": bool(keywords.get("logger")),
        "enable_checkpointing": _has(callbacks, package.callbacks.Checkpoint),
        "enable_progress_bar": _has(callbacks, package.callbacks.ProgressBar),
        "enable_model_summary": False,
        "default_root_dir": folder,
    }
    device = comm.device
    fixed = {
        "accelerator": device.type,
        "devices": 1 if device.type == "cpu" else [device.index],
        "use_distributed_sampler": False,
        # A copy, since Trainer adds its own callbacks to the list.
        "callbacks": list(callbacks),
    }
    return keywords | {k: v for k, v in defaults.items() if keywords.get(k) is None} | fixed


def for_rehearsal(keywords: dict[str, Any]) -> dict[str, Any]:
    """Validates after each of the short epochs, and keeps no tracker's run."""
    limits = ("limit_train_batches", "limit_val_batches")
    # A fraction of a few batches would be none.
    whole = {
        name: 1.0 for name in limits if isinstance(keywords.get(name), float) and keywords[name]
    }
    each_epoch = {"val_check_interval": None, "check_val_every_n_epoch": 1}
    return keywords | whole | each_epoch | {"logger": False}


def fit_keywords(data: Any, package: ModuleType) -> dict[str, Any]:
    """The keywords that pass `data`, from `data_creator`, to `Trainer.fit`."""
    if isinstance(data, package.LightningDataModule):
        return {"datamodule": data}
    if isinstance(data, tuple) and len(data) == 2 and data[0] is not None:
        return {"train_dataloaders": data[0], "val_dataloaders": data[1]}
    if hasattr(data, "train_dataloader"):
        raise SettingsError(
            f"data_creator returned a {type(data).__name__}, which is no LightningDataModule of "
            f"{package.__name__}. Import it and the LightningModule from the same package."
        )
    if data is None or isinstance(data, tuple | list):
        raise SettingsError(
            f"data_creator returned a {type(data).__name__}. Expected a LightningDataModule, a "
            "loader, or the tuple (train, validation). Several training loaders go in a dict."
        )
    return {"train_dataloaders": data}


def check_module(module: Any) -> None:
    for name in ("training_step", "validation_step"):
        if "dataloader_iter" in inspect.signature(getattr(module, name)).parameters:
            raise SettingsError(
                f"{name} takes dataloader_iter, so a trial cannot tell which samples a step has "
                "seen. Let it take (batch, batch_idx)."
            )


def _faults(
    keywords: Mapping[str, Any], package: ModuleType, comm: Communicator, workers: int
) -> dict[str, str]:
    """The keywords that cannot work, each with its fix."""
    strategy = keywords.get("strategy") or "auto"
    plugins = _as_list(keywords.get("plugins"))
    devices = keywords.get("devices") or "auto"
    is_plain_ddp = type(strategy) is package.strategies.DDPStrategy
    placing = "Leave it out, and set as_trainable's"
    checks = {
        "strategy": (
            is_plain_ddp or strategy in _DDP_NAMES,
            "A trial is data-parallel, as under 'ddp'. Leave it out.",
        ),
        "devices": (str(devices) in ("auto", "-1", str(workers or 1)), f"{placing} num_workers."),
        "num_nodes": (keywords.get("num_nodes") in (None, 1), f"{placing} num_workers."),
        "accelerator": (
            (keywords.get("accelerator") or "auto") in _ACCELERATORS[comm.device.type],
            f"This trial is on the device {comm.device.type!r}. {placing} use_gpu.",
        ),
        "plugins": (
            not _has(plugins, package.plugins.ClusterEnvironment | package.plugins.CheckpointIO),
            "The trial has its own ClusterEnvironment and CheckpointIO. Leave yours out.",
        ),
        "barebones": (not keywords.get("barebones"), "It turns off self.log. Leave it out."),
        "val_check_interval": (
            not isinstance(keywords.get("val_check_interval"), str | dict | datetime.timedelta),
            "The ranks' clocks differ. Give a count of batches, or a fraction of an epoch.",
        ),
    }
    return {name: fix for name, (is_fine, fix) in checks.items() if not is_fine}


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _has(objects: list[Any], kind: Any) -> bool:
    return any(isinstance(each, kind) for each in objects)

"""Storing Lightning's checkpoint inside the trial's, without repeating what that holds."""

from collections.abc import Mapping
from typing import Any

import torch

from tune_sgd.checkpoint.encoding import decode
from tune_sgd.checkpoint.weights import bare_name

#: A complete checkpoint for Lightning's own loader, written beside the trial's.
FILE = "lightning.ckpt"
_RESTORED_BY_TRIAL = ("optimizer_states", "lr_schedulers")
_FROM_CONFIG = ("hyper_parameters", "hparams_name", "hparams_type")


def from_lightning(dumped: Mapping[str, Any], module: torch.nn.Module) -> dict[str, Any]:
    """Lightning's checkpoint, without what the trial saves itself or takes from the config."""
    kept = {
        key: value
        for key, value in dumped.items()
        if key not in _RESTORED_BY_TRIAL and key.removeprefix("datamodule_") not in _FROM_CONFIG
    }
    # A hook may have put in other weights, as WeightAveraging does. None stands for the module's.
    own = module.state_dict()
    kept["state_dict"] = {
        key: None if _is_same(value, own.get(key)) else value
        for key, value in dumped["state_dict"].items()
    }
    return kept


def for_lightning(saved: Mapping[str, Any], trainer: Mapping[str, Any], module: Any) -> Any:
    """Undoes `from_lightning`. `trainer` is the decoded trainer state of the checkpoint `saved`."""
    own = saved["models"][0]
    kept = trainer["checkpoint"]
    weights = {
        key: decode(own[bare_name(key)]) if value is None else value
        for key, value in kept["state_dict"].items()
    }
    built = {"state_dict": weights, "hyper_parameters": dict(module.hparams)}
    return kept | built | {key: [] for key in _RESTORED_BY_TRIAL}


def _is_same(first: Any, second: Any) -> bool:
    both = torch.is_tensor(first) and torch.is_tensor(second)
    return both and not first.is_sparse and first.is_set_to(second)

"""Lightning's checkpoint inside the trial's, less what that holds or the config decides."""

from collections.abc import Mapping
from typing import Any

import torch

from tune_sgd.checkpoint.encoding import decode
from tune_sgd.checkpoint.weights import bare_name

#: Lightning's own whole checkpoint, beside the trial's.
FILE = "lightning.ckpt"
_RESTORED_BY_TRIAL = ("optimizer_states", "lr_schedulers")
_FROM_CONFIG = ("hyper_parameters", "hparams_name", "hparams_type")


def from_lightning(dumped: Mapping[str, Any], module: Any) -> dict[str, Any]:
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
    """`saved` is the trial's checkpoint, and `trainer` the decoded part of it."""
    own, kept = saved["models"][0], trainer["checkpoint"]
    weights = {
        key: decode(own[bare_name(key)]) if value is None else value
        for key, value in kept["state_dict"].items()
    }
    built = {"state_dict": weights, "hyper_parameters": dict(module.hparams)}
    return kept | built | {key: [] for key in _RESTORED_BY_TRIAL}


def _is_same(first: Any, second: Any) -> bool:
    both = torch.is_tensor(first) and torch.is_tensor(second)
    return both and not first.is_sparse and first.is_set_to(second)

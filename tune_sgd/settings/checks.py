"""What each setting may be, on its own. A check returns the value in its plain form."""

from __future__ import annotations

import inspect
import math
import numbers
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

from tune_sgd.errors import SettingsError

Check = Callable[[str, Any], Any]

_LOADER_KEYWORDS = frozenset(
    "shuffle sampler batch_sampler num_workers collate_fn pin_memory drop_last timeout "  # noqa: SIM905
    "worker_init_fn multiprocessing_context generator prefetch_factor persistent_workers".split()
)


def plain_scalar(value: Any) -> Any:
    """A NumPy scalar as the Python value that it stands for. Anything else is returned as it is."""
    if type(value).__module__ == "numpy" and getattr(value, "ndim", None) == 0:
        return value.item()
    return value


def refuse(name: str, value: Any, fix: str) -> SettingsError:
    shown = reprlib.Repr()
    shown.maxother = shown.maxstring = 80
    return SettingsError(f"{name}={shown.repr(value)} cannot be used. {fix}")


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def check_count(name: str, value: Any, least: int = 1) -> int:
    value = plain_scalar(value)
    if not _is_number(value) or value != int(value) or not least <= value < 2**63:
        raise refuse(name, value, f"Give a whole number, {least} or more.")
    return int(value)


def _count_from_zero(name: str, value: Any) -> int:
    return check_count(name, value, least=0)


def _positive(name: str, value: Any) -> float:
    if not _is_number(value) or value <= 0:
        raise refuse(name, value, "Give a finite number above 0.")
    return float(value)


def _amount(name: str, value: Any) -> float:
    if not _is_number(value) or value < 0 or (value > 1 and value != int(value)):
        raise refuse(name, value, "Ray takes a whole number, or a fraction between 0 and 1.")
    return float(value)


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise refuse(name, value, "Give True or False.")
    return value


def _one_of(*choices: str, **aliases: str) -> Check:
    def check(name: str, value: Any) -> str:
        if not isinstance(value, str) or value not in (*choices, *aliases):
            raise refuse(name, value, f"Choose one of {', '.join(map(repr, choices))}.")
        return aliases.get(value, value)

    return check


def accepts(function: Callable[..., Any], count: int) -> bool:
    """Whether `function` can be called with this many positional arguments."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return True
    try:
        signature.bind(*range(count))
    except TypeError:
        return False
    return True


def function_of(*parameters: str) -> Check:
    def check(name: str, value: Any) -> Any:
        usage = f"{name}({', '.join(parameters)})"
        if not isinstance(value, type) and hasattr(value, "state_dict"):
            raise refuse(name, value, f"Give a function {usage} that builds it, not the object.")
        if isinstance(value, str) and value.startswith("<"):
            # What a PBT policy file, or params.json, makes of a function.
            raise refuse(name, value, "A function was stored as text: bind it with as_trainable.")
        if not callable(value) or not accepts(value, len(parameters)):
            raise refuse(name, value, f"Give a function that can be called as {usage}.")
        return value

    return check


def _loss_creator(name: str, value: Any) -> Any:
    if isinstance(value, type) and accepts(value, 0):
        return value
    return function_of("config")(name, value)


def _operator_class(name: str, value: Any) -> Any:
    # By name, because importing the class would import torch.
    if not isinstance(value, type) or all(c.__name__ != "TrainingOperator" for c in value.__mro__):
        raise refuse(name, value, "Give a subclass of tune_sgd.TrainingOperator, not an instance.")
    if not accepts(value, 0):
        raise refuse(name, value, "Its __init__ needs arguments: override setup(config) instead.")
    return value


def _dict(name: str, value: Any) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise refuse(name, value, "Give a dict.")
    return {key: plain_scalar(item) for key, item in value.items()}


def _loader_options(name: str, value: Any) -> dict[str, Any]:
    options = _dict(name, value)
    if "batch_size" in options:
        raise refuse(name, value, "Set the global batch with the batch_size setting instead.")
    if unknown := options.keys() - _LOADER_KEYWORDS:
        raise refuse(name, value, f"Remove {unknown}: it takes {sorted(_LOADER_KEYWORDS)}.")
    return options


def _names(name: str, value: Any) -> tuple[str, ...]:
    if not isinstance(value, list | tuple | set) or not all(isinstance(key, str) for key in value):
        raise refuse(name, value, "Give a tuple of hyperparameter names, such as ('crop',) or ().")
    return tuple(sorted(value))


def _resources(name: str, value: Any) -> dict[str, float]:
    resources = {}
    for key, amount in _dict(name, value).items():
        if not isinstance(key, str) or key in ("cpu", "gpu", "num_cpus", "num_gpus"):
            raise refuse(name, value, "Use Ray's names, as in {'CPU': 4, 'GPU': 0.5}.")
        resources[key] = _amount(f"{name}[{key!r}]", amount)
    return resources


CHECKS: dict[str, Check] = {
    "model_creator": function_of("config"),
    "data_creator": function_of("config"),
    "optimizer_creator": function_of("model", "config"),
    "loss_creator": _loss_creator,
    "scheduler_creator": function_of("optimizer", "config"),
    "scheduler_step_freq": _one_of("batch", "epoch", "validation", "manual"),
    "training_operator_cls": _operator_class,
    "initialization_hook": function_of(),
    "config": _dict,
    "batch_size": check_count,
    "micro_batch_size": check_count,
    "dataloader_config": _loader_options,
    "shard_data": check_flag,
    "data_seed": _count_from_zero,
    "data_keys": _names,
    "seed": _count_from_zero,
    "precision": _one_of("fp32", "bf16", "fp16"),
    "use_fp16": check_flag,
    "max_grad_norm": _positive,
    "num_workers": _count_from_zero,
    "num_replicas": _count_from_zero,
    "use_gpu": check_flag,
    "resources_per_worker": _resources,
    "strategy": _one_of("ddp", "ps", simple="ddp"),
    "backend": _one_of("auto", "gloo", "nccl", "shm"),
    "grad_shard_bytes": check_count,
    "find_unused_parameters": check_flag,
    "max_retries": _count_from_zero,
    "min_workers": check_count,
    "timeout_s": _positive,
    "start_timeout_s": _positive,
    "coordinator_cpus": _amount,
    "placement_strategy": _one_of("PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD"),
    "steps_per_iteration": check_count,
    "validation_steps": check_count,
    "stop_on_divergence": check_flag,
}


def check_setting(name: str, value: Any, checks: Mapping[str, Check] = CHECKS) -> Any:
    """The plain form of a setting's value. None always stands for the default."""
    return None if value is None else checks[name](name, plain_scalar(value))

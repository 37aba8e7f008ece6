"""torch's global switches, which one trial could set and so change the next in its process.

A test fails if torch has a switch that is neither listed here nor excused there. A listed switch
that the installed torch lacks is skipped.
"""

import contextlib
import copy
import operator
import sys
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.backends import opt_einsum
from torch.utils._config_module import ConfigModule

#: The switches behind `torch.backends`, which `torch._C` has as `_get_<name>` and `_set_<name>`.
#: Some have no public getter, or one that gives only a part of the value.
_NATIVE = """
    cudnn_enabled cudnn_benchmark cudnn_deterministic cudnn_allow_tf32 cudnn_depthwise_kernel
    cublas_allow_tf32 cublas_allow_fp16_accumulation cublas_allow_fp16_reduced_precision_reduction
    cublas_allow_bf16_reduced_precision_reduction cpu_allow_fp16_reduced_precision_reduction
    blas_preferred_backend linalg_preferred_backend rocm_fa_preferred_backend miopen_immediate
    mkldnn_enabled mkldnn_deterministic onednn_allow_tf32 nnpack_enabled qengine
    sdp_priority_order math_sdp_allow_fp16_bf16_reduction sm_carveout_experimental
    deterministic_fill_uninitialized_memory graph_executor_optimize autograd_fallback_mode
"""
_ATTENTION_KERNELS = ("flash", "fa3", "mem_efficient", "math", "cudnn", "overrideable")
#: Each setter with its getter, as attributes of `torch`.
GETTER_OF = {
    **{f"_C._set_{name}": f"_C._get_{name}" for name in _NATIVE.split()},
    **{f"_C._set_sdp_use_{name}": f"_C._get_{name}_sdp_enabled" for name in _ATTENTION_KERNELS},
    "set_float32_matmul_precision": "get_float32_matmul_precision",
    "set_default_dtype": "get_default_dtype",
    "set_num_threads": "get_num_threads",
    "set_grad_enabled": "is_grad_enabled",
    "set_autocast_cache_enabled": "is_autocast_cache_enabled",
    "set_warn_always": "is_warn_always_enabled",
    "backends.mha.set_fastpath_enabled": "backends.mha.get_fastpath_enabled",
    "jit.enable_onednn_fusion": "jit.onednn_fusion_enabled",
    "_C._cuda_set_cudnn_benchmark_limit": "_C._cuda_get_cudnn_benchmark_limit",
    "_C._set_check_sparse_tensor_invariants": "_C._check_sparse_tensor_invariants",
    "_C._set_multithreading_enabled": "_C._is_multithreading_enabled",
    "_C._set_view_replay_enabled": "_C._is_view_replay_enabled",
    "_C._set_grad_layout_enforcement_enabled": "_C._is_grad_layout_enforcement_enabled",
    **{
        f"__future__.set_{name}": f"__future__.get_{name}"
        for name in ("overwrite_module_params_on_conversion", "swap_module_params_on_conversion")
    },
}
#: The scopes of `fp32_precision`. While one is "none", it inherits from a wider one before it.
_FP32_SCOPES = [
    ("generic", "all"),
    *((backend, op) for backend in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")),
]
#: Stands for the value of an old TF32 switch, which torch refuses to read once a new one is set.
_UNREADABLE = object()


class _Switch(NamedTuple):
    get: Callable[[], Any]
    #: A tuple from `get` is passed as several arguments.
    set: Callable[..., Any]

    def read(self) -> Any:
        try:
            return self.get()
        except RuntimeError:
            return _UNREADABLE


class Switches:
    """A snapshot of the switches, and of config modules such as `torch._dynamo.config`."""

    def __init__(self) -> None:
        with warnings.catch_warnings(action="ignore"):
            self._saved = [(switch, switch.read()) for switch in _switches()]
        self._configs = {module: _overrides(module) for module in _config_modules()}

    def restore(self) -> None:
        """Resets what has changed since the snapshot, and empties `torch.compile`'s cache."""
        with warnings.catch_warnings(action="ignore"):
            # Twice, because the old and the new TF32 switches each write to the other.
            for switch, value in self._saved * 2:
                if value is not _UNREADABLE and switch.read() != value:
                    switch.set(*value if isinstance(value, tuple) else (value,))
            for module in _config_modules():
                saved = self._configs.get(module, {})
                now = _overrides(module)
                for name in saved.keys() | now.keys():
                    wanted = saved.get(name, module._config[name].default)
                    if name not in now or now[name] != wanted:
                        setattr(module, name, copy.copy(wanted))
        forget_compiled_code()


def forget_compiled_code() -> None:
    """Empties `torch.compile`'s cache: after a few compilations, torch runs a function eagerly."""
    # Resetting imports the whole compiler, so it is skipped if nothing has been compiled.
    if has_compiled_code():
        torch.compiler.reset()


def has_compiled_code() -> bool:
    dynamo = sys.modules.get("torch._dynamo")
    return dynamo is not None and bool(dynamo.convert_frame.input_codes.seen)


def _switches() -> Iterator[_Switch]:
    if get_precision := getattr(torch._C, "_get_fp32_precision_getter", None):
        for scope in _FP32_SCOPES:
            yield _Switch(partial(get_precision, *scope), partial(_set_fp32_precision, scope))
    for setter, getter in GETTER_OF.items():
        with contextlib.suppress(AttributeError):
            yield _Switch(*operator.attrgetter(getter, setter)(torch))
    for device in ("cpu", "cuda"):
        for get, set_ in (
            (torch.get_autocast_dtype, torch.set_autocast_dtype),
            (torch.is_autocast_enabled, torch.set_autocast_enabled),
        ):
            yield _Switch(partial(get, device), partial(set_, device))
    for name in ("enabled", "strategy"):
        yield _Switch(partial(getattr, opt_einsum, name), partial(setattr, opt_einsum, name))
    yield _Switch(_get_determinism, _set_determinism)
    yield _Switch(_get_anomaly_mode, torch.set_anomaly_enabled)
    yield _Switch(lambda: torch.empty(0).device, _set_default_device)
    # Flushing denormals has no getter, but shows in arithmetic.
    yield _Switch(lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal)


def _set_default_device(device: torch.device) -> None:
    torch.set_default_device(None if device.type == "cpu" else device)
    if device.type == "cpu":
        # torch 2.7 leaves a None here, at which its own get_default_device raises.
        vars(torch._GLOBAL_DEVICE_CONTEXT).pop("device_context", None)


def _set_fp32_precision(scope: tuple[str, str], value: str) -> None:
    """Lets the scope inherit again if that gives `value`: the getter cannot tell the two apart."""
    native: Any = torch._C
    native._set_fp32_precision_setter(*scope, "none")
    if native._get_fp32_precision_getter(*scope) != value:
        native._set_fp32_precision_setter(*scope, value)


def _get_determinism() -> tuple[bool, bool]:
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled(), warn_only


def _set_determinism(enabled: bool, warn_only: bool) -> None:
    torch.use_deterministic_algorithms(enabled, warn_only=warn_only)


def _get_anomaly_mode() -> tuple[bool, bool]:
    return torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()


def _config_modules() -> list[Any]:
    return [each for each in list(sys.modules.values()) if issubclass(type(each), ConfigModule)]


def _overrides(module: Any) -> dict[str, Any]:
    """The options of a config module that something has set."""
    found = {}
    for name, entry in module._config.items():
        value = entry.user_override
        value = value.get() if isinstance(value, ContextVar) else value
        if type(value) is not object:
            found[name] = copy.copy(value) if isinstance(value, list | set | dict) else value
    return found

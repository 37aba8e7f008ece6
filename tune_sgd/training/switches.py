"""torch's global switches, which one trial could set and so change the next in its process.

A test fails if torch has a switch that is neither listed here nor excused there. A listed switch
that the installed torch lacks is skipped.
"""

import contextlib
import copy
import importlib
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
    cublaslt_prefer_grouped_gemm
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
#: The switches that go from the user's script to the replicas, unless they have these defaults.
SCRIPT_DEFAULTS = {
    **dict.fromkeys(["generic all", "cuda all", "cuda matmul"], "none"),
    **dict.fromkeys(["cuda conv", "cuda rnn"], "tf32"),
    "_C._set_cublas_allow_tf32": False,
    "_C._set_cudnn_allow_tf32": True,
    "_C._set_cudnn_benchmark": False,
    "_C._set_cudnn_deterministic": False,
    "_C._set_cudnn_enabled": True,
    **{f"_C._set_sdp_use_{name}": True for name in ("flash", "mem_efficient", "math")},
    "set_float32_matmul_precision": "highest",
    "set_default_dtype": torch.float32,
    "determinism": (False, False),
}
_COMPILERS_CONFIGS = ("torch._dynamo.config", "torch._inductor.config")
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
        self._switches = dict(_switches())
        with warnings.catch_warnings(action="ignore"):
            self._values = {name: switch.read() for name, switch in self._switches.items()}
        self._configs = {each.__name__: _overrides(each) for each in _config_modules()}

    def of_script(self) -> "ScriptSwitches":
        """In the driver: what the user's script has set, of what a replica should take over."""
        own = {name: self._values.get(name, _UNREADABLE) for name in SCRIPT_DEFAULTS}
        values = {k: v for k, v in own.items() if v not in (_UNREADABLE, SCRIPT_DEFAULTS[k])}
        configs = {
            module: {k: v for k, v in options.items() if isinstance(v, int | float | str)}
            for module, options in self._configs.items()
            if module in _COMPILERS_CONFIGS
        }
        return ScriptSwitches(values, {module: each for module, each in configs.items() if each})

    def adopt(self, before: "Switches", after: "Switches") -> None:
        """Takes over what has changed between two other snapshots."""
        self._values |= {k: v for k, v in after._values.items() if v != before._values[k]}
        for module, options in after._configs.items():
            earlier = before._configs.get(module, {})
            changed = {k: v for k, v in options.items() if k not in earlier or earlier[k] != v}
            self._configs.setdefault(module, {}).update(changed)

    def restore(self, script: "ScriptSwitches | None" = None) -> None:
        """Resets what has changed since the snapshot, and empties `torch.compile`'s cache."""
        values, configs = script or ({}, {})
        for module in configs:
            importlib.import_module(module)
        with warnings.catch_warnings(action="ignore"):
            self._set(self._values)
            self._set(values)
            for config in _config_modules():
                saved = self._configs.get(config.__name__, {}) | configs.get(config.__name__, {})
                now = _overrides(config)
                for name in saved.keys() | now.keys():
                    wanted = saved.get(name, config._config[name].default)
                    if name not in now or now[name] != wanted:
                        setattr(config, name, copy.copy(wanted))
        forget_compiled_code()

    def _set(self, values: dict[str, Any]) -> None:
        # Twice, because the old and the new TF32 switches each write to the other.
        for name, value in [*values.items()] * 2:
            switch = self._switches.get(name)
            if switch is not None and value is not _UNREADABLE and switch.read() != value:
                switch.set(*value if isinstance(value, tuple) else (value,))


class ScriptSwitches(NamedTuple):
    """By name, the switches that the driver has set, and the options of each config module."""

    values: dict[str, Any]
    configs: dict[str, dict[str, Any]]


def forget_compiled_code() -> None:
    """Empties `torch.compile`'s cache: after a few compilations, torch runs a function eagerly."""
    # Resetting imports the whole compiler, so it is skipped if nothing has been compiled.
    if has_compiled_code():
        torch.compiler.reset()


def has_compiled_code() -> bool:
    dynamo = sys.modules.get("torch._dynamo")
    return dynamo is not None and bool(dynamo.convert_frame.input_codes.seen)


def _switches() -> Iterator[tuple[str, _Switch]]:
    if get_precision := getattr(torch._C, "_get_fp32_precision_getter", None):
        for scope in _FP32_SCOPES:
            switch = _Switch(partial(get_precision, *scope), partial(_set_fp32_precision, scope))
            yield " ".join(scope), switch
    for setter, getter in GETTER_OF.items():
        with contextlib.suppress(AttributeError):
            yield setter, _Switch(*operator.attrgetter(getter, setter)(torch))
    for device in ("cpu", "cuda"):
        for get, set_ in (
            (torch.get_autocast_dtype, torch.set_autocast_dtype),
            (torch.is_autocast_enabled, torch.set_autocast_enabled),
        ):
            yield f"{set_.__name__} {device}", _Switch(partial(get, device), partial(set_, device))
    for name in ("enabled", "strategy"):
        switch = _Switch(partial(getattr, opt_einsum, name), partial(setattr, opt_einsum, name))
        yield f"opt_einsum {name}", switch
    yield "determinism", _Switch(_get_determinism, _set_determinism)
    yield "anomaly mode", _Switch(_get_anomaly_mode, torch.set_anomaly_enabled)
    yield "default device", _Switch(lambda: torch.empty(0).device, _set_default_device)
    # Flushing denormals has no getter, but shows in arithmetic.
    yield "denormals", _Switch(lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal)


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

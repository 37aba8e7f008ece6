"""torch's global switches, which one trial could set and so change the next in its process.

They are found by the names that torch gives them, so those of a later torch are covered too.
"""

import copy
import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils._config_module import ConfigModule

#: A getter and its setter.
_Switch = tuple[Callable[[], Any], Callable[[Any], Any]]
#: What torch raises on reading an old TF32 switch once the new one is in use.
_UNREADABLE = object()
#: Pairs of `_get_x` and `_set_x` that are not settings.
_NOT_SWITCHES = (
    "thread_name",
    "tracing_state",
    "value_trace",
    "torch_function_state",
    "graph_exec_group",
)
#: Each inherits from the ones before it while it is "none".
_FP32_SCOPES = [
    ("generic", "all"),
    *((backend, op) for backend in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")),
]


class Switches:
    """The switches as they are when it is made."""

    def __init__(self) -> None:
        with warnings.catch_warnings(action="ignore"):
            self._saved = [(switch, _read(switch)) for switch in _switches()]
        self._configs = {module: _overrides(module) for module in _config_modules()}

    def restore(self) -> None:
        with warnings.catch_warnings(action="ignore"):
            # Twice, because the old and the new TF32 switches each write to the other.
            for switch, value in self._saved * 2:
                if value is not _UNREADABLE and _read(switch) != value:
                    switch[1](value)
            for module in _config_modules():
                saved, now = self._configs.get(module, {}), _overrides(module)
                for name in saved.keys() | now.keys():
                    wanted = saved.get(name, module._config[name].default)
                    if now.get(name, wanted) != wanted or name not in now:
                        setattr(module, name, copy.copy(wanted))
        forget_compiled_code()


def forget_compiled_code() -> None:
    """torch compiles a function a few times at most, and from then on runs it eagerly."""
    dynamo = sys.modules.get("torch._dynamo")
    # Resetting imports the whole compiler, so it is skipped if nothing has been compiled.
    if dynamo is not None and dynamo.convert_frame.input_codes.seen:
        torch.compiler.reset()


def _read(switch: _Switch) -> Any:
    try:
        return switch[0]()
    except (RuntimeError, TypeError):
        return _UNREADABLE


def _switches() -> Iterator[_Switch]:
    native: Any = torch._C
    if hasattr(native, "_get_fp32_precision_getter"):
        for scope in _FP32_SCOPES:
            read = functools.partial(native._get_fp32_precision_getter, *scope)
            yield read, functools.partial(_set_fp32_precision, scope)
    yield torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
    yield (
        _get_determinism,
        lambda flags: torch.use_deterministic_algorithms(flags[0], warn_only=flags[1]),
    )
    yield _get_anomaly_mode, lambda flags: torch.set_anomaly_enabled(*flags)
    for name in dir(native):
        own = name.removeprefix("_get_")
        kernel = own.removesuffix("_sdp_enabled")
        setter = getattr(native, f"_set_{own}", None) or getattr(
            native, f"_set_sdp_use_{kernel}", None
        )
        if name.startswith("_get_") and setter and own not in _NOT_SWITCHES:
            yield getattr(native, name), functools.partial(_set_native, setter)
    for owner in (torch, torch.backends.mha, torch.__future__):
        for name in (name[4:] for name in vars(owner) if name.startswith("set_")):
            getter = vars(owner).get(f"get_{name}") or vars(owner).get(f"is_{name}")
            if getter and name not in ("rng_state", "num_interop_threads", "default_device"):
                yield getter, vars(owner)[f"set_{name}"]
    for device in ("cpu", "cuda"):
        for name, getter in (
            ("dtype", torch.get_autocast_dtype),
            ("enabled", torch.is_autocast_enabled),
        ):
            yield (
                functools.partial(getter, device),
                functools.partial(getattr(torch, f"set_autocast_{name}"), device),
            )
    yield lambda: torch.empty(0).device, _set_default_device
    # It has no getter, but shows in arithmetic.
    yield lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal


def _set_default_device(device: torch.device) -> None:
    torch.set_default_device(None if device.type == "cpu" else device)
    if device.type == "cpu":
        # torch 2.7 leaves a None here, at which its own get_default_device raises.
        vars(torch._GLOBAL_DEVICE_CONTEXT).pop("device_context", None)


def _set_native(setter: Callable[..., Any], value: Any) -> None:
    setter(*value) if isinstance(value, tuple) else setter(value)


def _set_fp32_precision(scope: tuple[str, str], value: str) -> None:
    native: Any = torch._C
    native._set_fp32_precision_setter(*scope, "none")
    if native._get_fp32_precision_getter(*scope) != value:
        native._set_fp32_precision_setter(*scope, value)


def _get_determinism() -> tuple[bool, bool]:
    return (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )


def _get_anomaly_mode() -> tuple[bool, bool]:
    return torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()


def _config_modules() -> list[Any]:
    """Such as `torch._dynamo.config`."""
    return [
        module for module in list(sys.modules.values()) if issubclass(type(module), ConfigModule)
    ]


def _overrides(module: Any) -> dict[str, Any]:
    """The options of a config module that something has set."""
    found = {}
    for name, entry in module._config.items():
        value = entry.user_override
        value = value.get() if isinstance(value, ContextVar) else value
        if type(value) is not object:
            found[name] = copy.copy(value) if isinstance(value, list | set | dict) else value
    return found

"""torch's global switches, which one trial could set and so change the next in its process."""

import functools
from collections.abc import Callable

import torch


def save_switches() -> list[Callable[[], object]]:
    """Returns functions that put the switches back as they are now."""
    cudnn, bind = torch.backends.cudnn, functools.partial
    return [
        bind(torch.set_default_dtype, torch.get_default_dtype()),
        bind(torch.set_num_threads, torch.get_num_threads()),
        bind(torch.set_grad_enabled, torch.is_grad_enabled()),
        bind(torch.set_anomaly_enabled, torch.is_anomaly_enabled()),
        bind(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision()),
        bind(_set_deterministic, torch.are_deterministic_algorithms_enabled()),
        bind(setattr, cudnn, "benchmark", cudnn.benchmark),
        bind(setattr, cudnn, "deterministic", cudnn.deterministic),
    ]


def _set_deterministic(enabled: bool) -> None:
    # Setting it imports the compiler, which takes a second.
    if enabled != torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(enabled)

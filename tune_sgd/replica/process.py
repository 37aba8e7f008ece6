"""What lasts as long as a replica's process: its group, its worker and torch's global switches."""

from __future__ import annotations

import gc
import importlib
import os
from collections.abc import Callable
from typing import Any

import torch

from tune_sgd.errors import SettingsError
from tune_sgd.files import SeenFile
from tune_sgd.replica.worker import Saved, Worker
from tune_sgd.settings import Plan
from tune_sgd.sync.group import Group
from tune_sgd.sync.rendezvous import Rendezvous
from tune_sgd.sync.seat import Seat


class RankProcess:
    """The pool calls these methods, and through `call` those of the worker."""

    def __init__(self, worker_class: str) -> None:
        """`worker_class` is written as "module:Class"."""
        module, name = worker_class.split(":")
        self._worker_class: type[Worker] = getattr(importlib.import_module(module), name)
        self._worker: Worker | None = None
        self._rendezvous = Rendezvous()
        self._group: Group | None = None
        self._switches = _read_switches()

    def listen(self, address: str, timeout_s: float) -> int:
        return self._rendezvous.listen(address, timeout_s)

    def join(self, seat: Seat) -> str | None:
        """Joins a new group. Returns why it is on gloo, if it should have been on shared memory."""
        os.environ.update(seat.environment())
        group, fallback = self._rendezvous.join(seat, device_of(seat))
        self.adopt(group)
        return fallback

    def adopt(self, group: Group) -> None:
        self._group = group
        if self._worker is None:
            self._worker = self._worker_class(group)
        else:
            self._worker.attach(group)

    def leave(self) -> None:
        """Closes this rank's connections, which frees the ranks that are waiting for it."""
        if self._worker is not None:
            self._worker.detach()
        if self._group is not None:
            self._group.close()
            self._group = None
        self._rendezvous.leave()
        # Gloo has no abort: its sockets close only when the last reference to the group is gone.
        gc.collect()

    def build(self, plan: Plan, saved: Saved | None) -> None:
        self.end_run()
        for write, value in self._switches:
            write(value)
        self.call("build", plan, saved)

    def end_run(self) -> None:
        if self._worker is not None:
            self._worker.close()
            # A run is full of cycles, and holds GPU memory and loader subprocesses.
            gc.collect()

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self._worker, method)(*args)

    def sees(self, file: SeenFile) -> bool:
        return file.is_here()

    def progress(self) -> tuple[int, int | None] | None:
        return None if self._worker is None else self._worker.progress()

    def close(self) -> None:
        self.end_run()
        self.leave()


def device_of(seat: Seat) -> torch.device:
    if seat.gpu_index is None:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise SettingsError(
            f"use_gpu=True, but torch {torch.__version__} finds no GPU here. Install a CUDA build "
            "of torch on a machine that has one, or set use_gpu=False."
        )
    torch.cuda.set_device(seat.gpu_index)
    return torch.device("cuda", seat.gpu_index)


def _read_switches() -> list[tuple[Callable[[Any], Any], Any]]:
    """Global state that one trial could set and so change the next, each with its setter."""
    cudnn = torch.backends.cudnn
    return [
        (torch.set_default_dtype, torch.get_default_dtype()),
        (torch.set_num_threads, torch.get_num_threads()),
        (torch.set_grad_enabled, torch.is_grad_enabled()),
        (torch.set_anomaly_enabled, torch.is_anomaly_enabled()),
        (torch.set_float32_matmul_precision, torch.get_float32_matmul_precision()),
        (_set_deterministic, torch.are_deterministic_algorithms_enabled()),
        (lambda value: setattr(cudnn, "benchmark", value), cudnn.benchmark),
        (lambda value: setattr(cudnn, "deterministic", value), cudnn.deterministic),
    ]


def _set_deterministic(enabled: bool) -> None:
    # Only on a change: the setter imports the compiler.
    if enabled != torch.are_deterministic_algorithms_enabled():
        torch.use_deterministic_algorithms(enabled)

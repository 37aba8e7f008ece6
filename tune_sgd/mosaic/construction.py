"""Calling the user's function so that the Trainer it builds fits this replica."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from tune_sgd.distributed.communicator import Communicator
from tune_sgd.errors import SettingsError
from tune_sgd.mosaic.logger import RayLogger
from tune_sgd.mosaic.quiet_import import composer
from tune_sgd.utils.wrapping import replaced


def construct(
    init: Any, config: Any, comm: Communicator, seed: int, keep_loggers: bool, callbacks: Any
) -> tuple[Any, RayLogger]:
    """The Trainer, with `callbacks` after the user's, and its `RayLogger`.

    The arguments are changed as they reach Trainer. Afterwards would be too late: its loggers
    would have opened their files and connections, and its first metrics would be lost.
    """
    original = composer.Trainer.__init__
    relay = RayLogger()

    @functools.wraps(original)
    def adapted(trainer: Any, **options: Any) -> None:
        if options.get("max_duration") is None or options.get("train_dataloader") is None:
            raise SettingsError(
                "The Trainer from trainer_init_per_worker needs a train_dataloader and a "
                "max_duration, since its fit() is called with no arguments."
            )
        given = composer.utils.ensure_tuple(options.get("loggers"))
        options["loggers"] = [
            relay,
            *(each for each in given if keep_loggers and not isinstance(each, RayLogger)),
        ]
        if not keep_loggers:
            options.update(progress_bar=False, log_to_console=False)
        options["callbacks"] = [*composer.utils.ensure_tuple(options.get("callbacks")), *callbacks]
        if options.get("seed") is None:
            # Composer adds the rank, and takes 32 bits.
            options["seed"] = seed % (2**32 - comm.size)
        is_own = isinstance(options.get("device"), composer.devices.DeviceGPU)
        if comm.device.type == "cuda" and not is_own:
            options["device"] = composer.devices.DeviceGPU()
        original(trainer, **options)

    with replaced(composer.Trainer, "__init__", adapted), _on_own_gpu(comm.device):
        trainer = init(config)
    if not isinstance(trainer, composer.Trainer) or relay not in trainer.logger.destinations:
        raise SettingsError(
            f"trainer_init_per_worker returned a {type(trainer).__name__}. Expected a "
            "composer.Trainer that it has built in that call, and has not fitted."
        )
    # Trainer puts its own checkpoint saver last.
    trainer.state.callbacks.sort(key=lambda callback: callback in callbacks)
    return trainer, relay


@contextmanager
def _on_own_gpu(device: torch.device) -> Iterator[None]:
    """A DeviceGPU would take the GPU numbered by the local rank, and insist on plain NCCL."""
    kind = composer.devices.DeviceGPU
    original = kind.__init__

    def adapted(gpu: Any, device_id: int | None = None, **options: Any) -> None:
        original(gpu, device.index, **options)
        gpu.dist_backend = dist.get_backend()

    with replaced(kind, "__init__", adapted if device.type == "cuda" else original):
        yield

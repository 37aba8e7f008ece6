"""Calling the user's creator so that the Trainer it builds fits this replica."""

import os
from collections.abc import Callable
from typing import Any

from transformers import PrinterCallback, ProgressCallback, Trainer, TrainingArguments
from transformers.trainer_utils import SaveStrategy
from transformers.utils import logging

from tune_sgd.distributed.communicator import Communicator
from tune_sgd.distributed.rank_info import RankInfo
from tune_sgd.errors import SettingsError
from tune_sgd.huggingface.settings import TransformersSettings
from tune_sgd.settings.checks import refuse
from tune_sgd.settings.spec import RunSpec
from tune_sgd.utils.wrapping import replaced

_ONE_MODEL_EACH = "Each replica of a trial holds the whole model. Leave it out."
_REFUSED = {
    "deepspeed": _ONE_MODEL_EACH,
    "fsdp": _ONE_MODEL_EACH,
    "parallelism_config": _ONE_MODEL_EACH,
    "auto_find_batch_size": "The ranks could settle on different sizes. Search the size instead.",
    "enable_jit_checkpoint": "Tune saves the checkpoints. Leave it out.",
    "push_to_hub": "Every trial would push to one repository. Push the sweep's winner instead.",
}


def construct(
    creator: Callable[[dict[str, Any]], Any],
    config: dict[str, Any],
    comm: Communicator,
    spec: RunSpec[TransformersSettings],
) -> Any:
    """Calls `creator`, checks the Trainer that it returns, and adjusts that for a trial."""
    # A Ray actor has these variables already. A replica in the calling process does not.
    for name, value in RankInfo().environment().items():
        os.environ.setdefault(name, value)
    on_cpu = comm.device.type == "cpu"
    # Otherwise accelerate picks the GPU by the local rank, and on CPUs lets each rank train alone.
    os.environ.update(ACCELERATE_TORCH_DEVICE=str(comm.device), ACCELERATE_USE_CPU=str(on_cpu))
    logging.disable_progress_bar()
    original = TrainingArguments.__post_init__

    def adapted(args: TrainingArguments) -> None:
        _check_arguments(args, on_cpu)
        args.use_cpu = on_cpu
        original(args)

    with replaced(TrainingArguments, "__post_init__", adapted):
        trainer = creator(config)
    if not isinstance(trainer, Trainer):
        raise SettingsError(
            f"trainer_creator returned a {type(trainer).__name__}. Expected a transformers.Trainer "
            "that has not been trained."
        )
    _check_arguments(trainer.args, on_cpu)
    _check_trainer(trainer, comm, spec)
    args = trainer.args
    # The trial weighs each rank's loss. transformers would multiply some by the worker count.
    args.average_tokens_across_devices = False
    # The filter would hide that a trial has diverged.
    args.logging_nan_inf_filter = False
    # Tune saves the checkpoints. Trials that shared an output_dir would load each other's.
    args.save_strategy = SaveStrategy.NO
    args.ignore_data_skip = False
    for printer in (PrinterCallback, ProgressCallback):
        trainer.pop_callback(printer)
    for callback in list(trainer.callback_handler.callbacks) if spec.rehearsal else ():
        if type(callback).__module__.startswith("transformers.integrations"):
            trainer.remove_callback(callback)  # A tracker would keep a run of the rehearsal.
    return trainer


def _check_arguments(args: Any, on_cpu: bool) -> None:
    for name, fix in _REFUSED.items():
        if value := getattr(args, name):
            raise refuse(f"TrainingArguments' {name}", value, fix)
    if args.use_cpu and not on_cpu:
        raise refuse("TrainingArguments' use_cpu", True, "This trial has GPUs. Leave it out.")
    optim = getattr(args.optim, "value", args.optim)
    if "lomo" in optim or "layerwise" in optim:
        fix = "It updates inside backward(), before the gradients are averaged. Choose another."
        raise refuse("TrainingArguments' optim", optim, fix)
    if (sampling := args.train_sampling_strategy) == "batch_rebalance":
        fix = "The trial cuts the batches among the ranks. Use 'group_by_length'."
        raise refuse("TrainingArguments' train_sampling_strategy", sampling, fix)


def _check_trainer(trainer: Any, comm: Communicator, spec: RunSpec[TransformersSettings]) -> None:
    pool = spec.pool
    most = spec.settings.max_workers
    if trainer.state.global_step:
        raise SettingsError(
            "trainer_creator has trained its Trainer, so the trial would train it twice. Return it "
            "without calling train()."
        )
    if (trainer.args.world_size, trainer.args.process_index) != (comm.size, comm.rank):
        raise SettingsError(
            "The TrainingArguments were made outside trainer_creator, so they know nothing of this "
            "trial's workers. Make them inside it, or copy them there with dataclasses.replace."
        )
    if trainer.is_model_parallel:
        raise SettingsError(f"The model has a device_map over several devices. {_ONE_MODEL_EACH}")
    shrinks = (pool.min_workers or pool.num_workers) < pool.num_workers
    if (shrinks or (most or 0) > max(pool.num_workers, 1)) and not splits_batches(trainer):
        shrinking = f"min_workers={pool.min_workers} could shrink"
        change = shrinking if shrinks else f"max_workers={most} could grow"
        raise SettingsError(
            f"{change} the global batch, since the batch size is per device. Make it global with "
            "accelerator_config={'split_batches': True}."
        )


def splits_batches(trainer: Any) -> bool:
    return bool(trainer.accelerator.split_batches)

"""All use of the private names of transformers and accelerate. `check` says if one is gone."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate.state import AcceleratorState, GradientState

from tune_sgd.runners.framework.wrapping import after, require_names, skip_once, wrap

_NAMES = (
    *("_init_training_state", "_run_epoch", "_maybe_log_save_evaluate", "_load_rng_state"),
    *("_get_num_items_in_batch", "_loss_shifts_labels", "get_resumed_dataloader"),
)


def check(trainer: Any) -> None:
    require_names(trainer, _NAMES, "transformers", tested="5.27")


def reset_singletons() -> None:
    """They keep the last Trainer's precision, and the loaders that it left open."""
    AcceleratorState._reset_state()
    GradientState._reset_state()


def after_evaluation_is_due(trainer: Any, action: Callable[[], None]) -> None:
    """After each step and each epoch, once logging, evaluation and plateau schedulers are done."""
    after(trainer, "_maybe_log_save_evaluate", action)


def resume_at(trainer: Any, place: Callable[[], tuple[int, int]], is_inside_epoch: bool) -> None:
    """`place()` gives the epochs done, and the batches done in this one. The loader skips them."""

    def init_state(original: Any, *args: Any, **kwargs: Any) -> tuple[int, int]:
        original(*args, **kwargs)
        return place()

    def run_epoch(original: Any, **keywords: Any) -> None:
        original(**keywords | {"resume_from_checkpoint": "the trial's checkpoint"})

    wrap(trainer, "_init_training_state", init_state)
    wrap(trainer, "_run_epoch", run_epoch)
    trainer._load_rng_state = lambda checkpoint: None
    trainer.get_resumed_dataloader = lambda loader, batches: loader
    if is_inside_epoch:
        skip_once(trainer.callback_handler, "on_epoch_begin", trainer.control)


def count_labels(trainer: Any, batch: Any) -> float | None:
    """The targets of a batch that are not padding, as the trainer counts them if it does."""
    if not hasattr(batch, "keys"):
        return None
    if (count := trainer._get_num_items_in_batch([batch], trainer.args.device)) is not None:
        return float(count)
    if not torch.is_tensor(labels := batch.get("labels")):
        return None
    return float((labels[..., 1:] if trainer._loss_shifts_labels else labels).ne(-100).sum())


def unlogged_loss(trainer: Any) -> torch.Tensor:
    """This rank's total of the steps' losses since the trainer last logged one."""
    return trainer._tr_loss  # type: ignore[no-any-return]


def loss_counters(trainer: Any) -> dict[str, Any]:
    names = ("_globalstep_last_logged", "_total_loss_scalar", "current_flos")
    return {name: getattr(trainer, name) for name in names}


def quiet_replay(trainer: Any) -> None:
    """torch warns of a scheduler that steps before its optimizer, as in a replay."""
    trainer.optimizer._opt_called = True

"""All use of the private names of transformers and accelerate. `check` says if one is gone."""

import dis
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from accelerate import state as accelerate_state

from tune_sgd.utils.wrapping import after, before, require_names, skip_once, wrap

_NAMES = (
    *("_init_training_state", "_run_epoch", "_maybe_log_save_evaluate", "_load_rng_state"),
    *("_get_num_items_in_batch", "_loss_shifts_labels", "get_resumed_dataloader"),
)
_LOSS_COUNTERS = ("_globalstep_last_logged", "_total_loss_scalar", "current_flos")
_TESTED = "5.27"


def check(trainer: Any) -> None:
    require_names(trainer, _NAMES, "transformers", _TESTED)


def check_started(trainer: Any) -> None:
    """As `check`, for the attributes that exist only once training has begun."""
    require_names(trainer, ["_tr_loss", *_LOSS_COUNTERS], "transformers", _TESTED)


def reset_singletons() -> None:
    """Resets accelerate's global state, which keeps the last Trainer's precision and loaders."""
    resets = ["AcceleratorState._reset_state", "GradientState._reset_state"]
    require_names(accelerate_state, resets, "accelerate", tested="1.16")
    accelerate_state.AcceleratorState._reset_state()
    accelerate_state.GradientState._reset_state()


@functools.cache
def attributes_of(base: type) -> frozenset[str]:
    """The attributes that the methods of one of transformers' own classes assign."""
    methods = filter(inspect.isfunction, map(inspect.unwrap, vars(base).values()))
    instructions = (each for method in methods for each in dis.get_instructions(method))
    return frozenset(each.argval for each in instructions if each.opname == "STORE_ATTR")


def before_logging(trainer: Any, action: Callable[[], None]) -> None:
    """Calls `action` after each step's and epoch's callbacks, before the ranks' losses meet."""
    before(trainer, "_maybe_log_save_evaluate", action)


def after_evaluation_is_due(trainer: Any, action: Callable[[], None]) -> None:
    """Calls `action` after each step's and epoch's logging, evaluation and plateau schedulers."""
    after(trainer, "_maybe_log_save_evaluate", action)


def resume_at(trainer: Any, place: Callable[[], tuple[int, int]], is_inside_epoch: bool) -> None:
    """Makes training start at `place()`: (epochs, batches). The loader does its own skipping."""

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
    """The number of a batch's targets that are not padding, by the trainer's count if any."""
    if not hasattr(batch, "keys"):
        return None
    count = trainer._get_num_items_in_batch([batch], trainer.args.device)
    if count is not None:
        return float(count)
    labels = batch.get("labels")
    if not torch.is_tensor(labels):
        return None
    return float((labels[..., 1:] if trainer._loss_shifts_labels else labels).ne(-100).sum())


def unlogged_loss(trainer: Any) -> torch.Tensor:
    """This rank's total of the steps' losses since the trainer last logged one."""
    return trainer._tr_loss  # type: ignore[no-any-return]


def loss_counters(trainer: Any) -> dict[str, Any]:
    return {name: getattr(trainer, name) for name in _LOSS_COUNTERS}


def quiet_replay(trainer: Any) -> None:
    """Silences torch's warning that a scheduler steps before its optimizer, as a replay does."""
    trainer.optimizer._opt_called = True

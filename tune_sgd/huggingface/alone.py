"""`Alone`: while every rank has the whole evaluation set, accelerate's joins add nothing."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from accelerate.data_loader import DataLoaderShard

from tune_sgd.huggingface import internals
from tune_sgd.huggingface.settings import TransformersSettings
from tune_sgd.runners.framework.fit import Fit
from tune_sgd.runners.framework.hooks import own_code
from tune_sgd.training.joins import WHOLE_SET, Reading
from tune_sgd.training.own_collectives import names_a_collective
from tune_sgd.utils.wrapping import before, replaced, wrap

#: Where a Trainer's own code meets an evaluation's batches.
BATCH_HOOKS = ("evaluation_loop", "prediction_step", "compute_loss")
_IN_METRICS = (
    "This joins the ranks by torch.distributed, but compute_metrics has all predictions on each, "
    "so samples may count several times. Remove the call, or set shard_validation if it is about "
    "something else."
)
_REPEATED = (
    "This joins the ranks by torch.distributed, but an evaluation batch had fewer samples than "
    "there are ranks, so some ran a repeated one. Use accelerator.gather_for_metrics, which drops "
    "it, or another per_device_eval_batch_size. Set shard_validation=True to allow the call."
)


class Alone:
    """It lasts until training goes on, since code may join what it collected after its loop.

    It is the `Reader` of `watching_joins`.
    """

    def __init__(self, fit: Fit[TransformersSettings], trainer: Any) -> None:
        wanted = fit.spec.settings.shard_validation
        owners = [trainer, *trainer.callback_handler.callbacks]
        code = own_code(owners, [*BATCH_HOOKS, "evaluate", "on_evaluate"])
        code.append(trainer.compute_loss_func)
        self._has_own_collective = fit.comm.size > 1 and names_a_collective(code)
        #: Whether the user's own evaluation code gets this rank's part of each batch.
        self.splits = self._has_own_collective if wanted is None else wanted
        #: Whether `compute_metrics` is running.
        self.is_scoring = False
        #: Whether a rank has run a repeated sample in an evaluation, since the last training step.
        self.has_repeated = False
        self._fit = fit
        self._trainer = trainer
        self._stack: ExitStack | None = None
        accelerator = trainer.accelerator
        for name in ("gather", "gather_for_metrics", "pad_across_processes", "reduce"):
            wrap(accelerator, name, self._join)
        wrap(trainer, "log", self._log)
        before(trainer, "get_batch_samples", self.end)
        before(trainer, "training_step", self.back_to_training)
        before(accelerator, "prepare_data_loader", self.end)
        internals.before_logging(trainer, self.back_to_training)

    def __bool__(self) -> bool:
        return self._stack is not None

    def reading(self) -> Reading:
        if self:
            return "whole"
        return "part" if self._fit.batch is not None or self._fit.is_evaluating else None

    def why_not_join(self) -> str | None:
        if self._fit.spec.settings.shard_validation is not None:
            return None
        if self:
            return _IN_METRICS if self.is_scoring else WHOLE_SET
        return _REPEATED if self.has_repeated and self.splits else None

    def is_alike(self, value: Any) -> bool:
        return len(set(self._fit.comm.at("a torchmetrics compute()").gather(value))) == 1

    def begin(self) -> None:
        trainer = self._trainer
        if self or self._fit.comm.size == 1:
            return
        stack = ExitStack()
        self._stack = stack
        states = trainer.accelerator.state, trainer.args.distributed_state
        # What torch.distributed has added up is still divided by the true count.
        for state in () if self._has_own_collective else states:
            stack.enter_context(replaced(state, "num_processes", 1))
        begin_shard = DataLoaderShard.begin

        def begin_split(loader: DataLoaderShard) -> None:
            self.end()  # Accelerate has split this loader, so its results need joining.
            begin_shard(loader)

        stack.enter_context(replaced(DataLoaderShard, "begin", begin_split))

    def end(self) -> None:
        if self._stack is not None:
            self._stack.close()
            self._stack = None

    def back_to_training(self) -> None:
        self.end()
        self.has_repeated = False

    def _join(self, join: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self:
            return args[0] if args else kwargs.get("tensor", kwargs.get("input_data"))
        with replaced(self, "has_repeated", False):  # The trainer's own loop calls these too.
            return join(*args, **kwargs)

    def _log(self, log: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A subclass's `log` may join what the ranks have collected in training."""
        was_alone = bool(self)
        self.end()
        result = log(*args, **kwargs)
        if was_alone:
            self.begin()
        return result

"""`TransformersRunner`: runs a transformers Trainer's `train()` in each replica."""

import functools
import math
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from tune_sgd.errors import warn
from tune_sgd.huggingface import internals
from tune_sgd.huggingface.alone import Alone
from tune_sgd.huggingface.construction import construct
from tune_sgd.huggingface.evaluation import Evaluation
from tune_sgd.huggingface.loaders import Loaders
from tune_sgd.huggingface.logs import Logs
from tune_sgd.huggingface.settings import TransformersSettings
from tune_sgd.huggingface.training import TransformersTraining
from tune_sgd.runners.framework.attributes import by_class
from tune_sgd.runners.framework.fit import Fit
from tune_sgd.runners.framework.scored import ScoredWeights
from tune_sgd.runners.models import refuse_lazy_layers
from tune_sgd.runners.paused import PausedRunner
from tune_sgd.training import user_code
from tune_sgd.training.results import Moment
from tune_sgd.utils.wrapping import before, wrap

user_code.LIBRARIES |= {"transformers", "accelerate", "peft"}
#: The fields of `TrainerState` that training changes. The others follow the arguments.
_PROGRESS = (
    *("epoch", "global_step", "num_input_tokens_seen", "total_flos"),
    *("log_history", "best_metric"),
)


class TransformersFit(Fit[TransformersSettings]):
    """One call of `Trainer.train`, which pauses after each evaluation."""

    field = "transformers"

    def train(self) -> None:
        creator = self.spec.load_code()["trainer_creator"]
        trainer = construct(creator, self.config, self.comm, self.spec)
        self._trainer = trainer
        internals.check(trainer)
        self.seed = trainer.args.seed
        refuse_lazy_layers(trainer.model)
        self.scored = ScoredWeights(trainer.model)
        self._logs = Logs()
        self._is_due = False
        self._is_at_epoch_end = False
        self._was_stopped = False
        #: For `load_best_model_at_end`: the best score so far, and the weights that had it.
        self._best: tuple[float, dict[str, torch.Tensor]] | None = None
        self._alone = Alone(self, trainer)
        self._loaders = Loaders(self, trainer, self._alone)
        self._training = TransformersTraining(self, trainer, self._loaders, self._logs)
        Evaluation(self, trainer, self._alone)
        # In evaluation mode, accelerate adds autocast and compilation, but no DDP.
        prepare = functools.partial(trainer.accelerator.prepare_model, evaluation_mode=True)
        trainer.accelerator.prepare_model = prepare
        trainer.add_callback(_LastCallback(self))
        before(trainer.callback_handler, "on_epoch_begin", lambda: self.seed_alike("epoch"))
        before(trainer.callback_handler, "on_train_end", self._load_best_weights)
        internals.after_evaluation_is_due(trainer, self._offer_pause)
        if self.saved is not None:
            trainer.args.eval_on_start &= not self.position.global_step
            wrap(trainer, "set_initial_training_values", self._plan_the_rest)
            internals.resume_at(trainer, lambda: self._start, self.position.batch > 0)
        try:
            with self.watching(self._alone):
                trainer.train()
        finally:
            self._alone.end()
        self._align_unlogged_loss()

    def take_logged(self) -> dict[str, Any]:
        logged = self._logs.take(self.comm)
        if (loss := self._training.take_mean_loss()) is not None:
            logged = {"loss": loss, "train_loss": loss} | logged
        return {key: value for key, value in logged.items() if key != "epoch"}

    def moment(self) -> Moment:
        return Moment(self._trainer.state.epoch, self._trainer.state.global_step)

    def limit(self) -> Moment:
        return Moment(math.inf, self._trainer.state.max_steps)

    def trainer_state(self) -> dict[str, Any]:
        trainer = self._trainer
        scaler = trainer.accelerator.scaler
        return {
            "state": {name: getattr(trainer.state, name) for name in _PROGRESS},
            "counters": internals.loss_counters(trainer),
            "unlogged_loss": internals.unlogged_loss(trainer).item(),
            "scaler": scaler and scaler.state_dict(),
            "was_stopped": self._was_stopped,
            "batch_size": self._loaders.training.loader.batch_size,
            "num_workers": self.comm.size,
            "best": self._best,
        }

    def export(self, folder: Path) -> None:
        with self.scored.in_model():
            self._trainer.save_model(str(folder))

    def _plan_the_rest(self, plan: Callable[..., Any], args: Any, feed: Any) -> tuple[Any, ...]:
        """Turns the position, which counts samples, into steps of the current batch size."""
        epochs, per_epoch, *sizes, batches, max_steps = plan(args, feed)
        position = self.position
        accumulated = args.gradient_accumulation_steps
        steps_done = position.batch // accumulated
        if (left := feed.batches_left()) is not None:
            steps_done = max(0, per_epoch - math.ceil(left / accumulated))
            if args.max_steps < 0:
                max_steps += position.global_step - (position.epoch * per_epoch + steps_done)
            else:
                to_go = max(0, max_steps - position.global_step)
                epochs = position.epoch + math.ceil((steps_done + to_go) / per_epoch)
        is_over = self.saved_trainer["was_stopped"] or position.global_step >= max_steps
        self._start = (epochs, 0) if is_over else (position.epoch, steps_done * accumulated)
        return epochs, per_epoch, *sizes, batches, max_steps

    def _begin(self) -> None:
        trainer = self._trainer
        internals.check_started(trainer)
        optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
        self.adopt(trainer.model, [optimizer], [trainer.lr_scheduler])
        self.results.may_overflow = trainer.accelerator.scaler is not None
        if self.saved_trainer is not None:
            self._load_progress(self.saved_trainer)
        callbacks = trainer.callback_handler.callbacks
        others = [trainer, trainer.args, trainer.state, trainer.control, trainer.processing_class]
        others += [trainer.accelerator, trainer.optimizer, *callbacks]
        ignored = ("transformers.integrations", "tune_sgd.")
        watched = (each for each in callbacks if not type(each).__module__.startswith(ignored))
        bases = (
            each for each in type(trainer).__mro__ if each.__module__.startswith("transformers.")
        )
        stock = {name for base in bases for name in internals.attributes_of(base)}
        roots: dict[str, tuple[Any, Collection[str]]] = {
            "trainer": (trainer, stock),
            "logs": (self._logs, ["_latest"]),
        }
        # A PEFT method may keep state in objects of its own, as AdaLoRA does for its ranks.
        tuners = [each for each in trainer.model.modules() if _is_peft_tuner(each)]
        layers = vars(torch.nn.Module()).keys()
        roots |= {f"peft {n}": (each, layers) for n, each in enumerate(tuners)}
        self._alone.end()
        self.begin({**by_class(watched), **roots}, others)

    def _load_progress(self, saved: dict[str, Any]) -> None:
        trainer = self._trainer
        size = self._loaders.training.loader.batch_size
        internals.quiet_replay(trainer)
        vars(trainer.state).update(saved["state"])
        vars(trainer).update(saved["counters"])
        internals.unlogged_loss(trainer).fill_(saved["unlogged_loss"])
        if saved["scaler"] and trainer.accelerator.scaler is not None:
            trainer.accelerator.scaler.load_state_dict(saved["scaler"])
        self._was_stopped = saved["was_stopped"]
        self._best = saved["best"] if trainer.args.load_best_model_at_end else None
        if saved["num_workers"] != self.comm.size and saved["batch_size"] != size:
            warn(
                f"The checkpoint is from {saved['num_workers']} workers and a global batch of "
                f"{saved['batch_size']}, but {self.comm.size} workers make that {size}. To keep "
                "it, set accelerator_config={'split_batches': True} and give the global size."
            )

    def _offer_pause(self) -> None:
        """Called after each step and epoch. Pauses if a result is due."""
        trainer = self._trainer
        control = trainer.control
        is_last = trainer.state.global_step >= trainer.state.max_steps
        self._alone.back_to_training()
        self._keep_best_weights()
        if self._is_at_epoch_end:
            self._is_at_epoch_end = False
            self._was_stopped = control.should_training_stop and not is_last
            if self._training.is_used_up or not control.should_training_stop:
                self.position.end_epoch()
                self._loaders.training.end_epoch()
            self._training.is_used_up = False
            self._is_due |= trainer.args.eval_strategy == "no"
            is_last |= self.position.epoch >= trainer.state.num_train_epochs
        # A result at an epoch's end waits for the callbacks, and the last one for `train`.
        elif self._training.is_used_up or control.should_epoch_stop:
            return
        if self._is_due and not (control.should_training_stop or is_last):
            self._is_due = False
            self._align_unlogged_loss()
            self.pause()

    def _keep_best_weights(self) -> None:
        trainer = self._trainer
        score = trainer.state.best_metric
        is_new = score is not None and (self._best is None or self._best[0] != score)
        if trainer.args.load_best_model_at_end and is_new:
            named = trainer.model.named_parameters(remove_duplicate=False)
            frozen = {name for name, parameter in named if not parameter.requires_grad}
            weights = {
                name: value.to("cpu", copy=True)
                for name, value in trainer.model.state_dict().items()
                if name not in frozen and torch.is_tensor(value)
            }
            self._best = score, weights

    def _load_best_weights(self) -> None:
        if self._best is not None:
            self._trainer.model.load_state_dict(self._best[1], strict=False)

    def _align_unlogged_loss(self) -> None:
        """Collective. Gives each rank the mean total, so that any rank's value can be saved."""
        loss = internals.unlogged_loss(self._trainer)
        loss.fill_(sum(self.comm.at("a result").gather(loss.item())) / self.comm.size)


def _is_peft_tuner(layer: torch.nn.Module) -> bool:
    return type(layer).__module__.startswith("peft.tuners.") and "peft_config" in vars(layer)


class _LastCallback(TrainerCallback):
    """Tells the fit where training stands, after all callbacks of the user's have run."""

    def __init__(self, fit: TransformersFit) -> None:
        self._fit = fit

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._fit._begin()

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not state.global_step:  # Drops eval_on_start's score, which must rank no trial.
            self._fit._logs.clear()
            self._fit.scored.forget()
            self._fit._is_due = False

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._fit.state.schedule.note_use(0)
        self._fit.gradients.before_update(self._fit.strategy.optimizers[0])

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._fit.position.global_step = state.global_step
        self._fit.gradients.end_step()
        control.should_save = False

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._fit._is_at_epoch_end = True
        control.should_save = False
        if self._fit.spec.rehearsal:  # It cannot wait for `eval_steps`.
            control.should_evaluate |= args.eval_strategy != "no"
            control.should_log = True

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._fit._is_due = True

    def on_log(self, args: Any, state: Any, control: Any, **keywords: Any) -> None:
        # Skips the closing summary, which covers only the training since the last resume.
        if "total_flos" not in keywords["logs"]:
            batch = self._fit.batch
            self._fit._logs.add(keywords["logs"], None if batch is None else batch.samples)


class TransformersRunner(PausedRunner[TransformersSettings]):
    """Runs one `TransformersFit` at a time."""

    call_class = TransformersFit
    checkpoint_fields = (TransformersFit.field,)
    #: All but the first are from `full_determinism`.
    variables = (
        *("ACCELERATE_", "CUDA_LAUNCH_BLOCKING", "CUBLAS_WORKSPACE_CONFIG"),
        *("ASCEND_LAUNCH_BLOCKING", "HCCL_DETERMINISTIC", "FLASH_ATTENTION_DETERMINISTIC"),
    )

    def tear_down(self) -> None:
        super().tear_down()
        internals.reset_singletons()

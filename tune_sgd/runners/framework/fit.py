"""`Fit`: one call of a framework's training method, in a thread that pauses at each result."""

import abc
import copy
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, ClassVar, TypeVar

from torch import nn
from torch.optim import Optimizer

from tune_sgd.checkpoint.encoding import decode, encode, split_config
from tune_sgd.data.position import Position
from tune_sgd.data.splitting import LocalBatch
from tune_sgd.distributed.communicator import Communicator
from tune_sgd.errors import SettingsError
from tune_sgd.runners.framework.attributes import Attributes, Roots
from tune_sgd.runners.framework.feeds import loaded_places, saved_places
from tune_sgd.runners.framework.pruning import add_masks
from tune_sgd.runners.framework.scored import ScoredWeights
from tune_sgd.runners.framework.settings import FrameworkSettings
from tune_sgd.runners.models import refuse_lazy_layers
from tune_sgd.runners.paused import LockstepCall
from tune_sgd.runners.paused_thread import JobThread
from tune_sgd.settings.spec import RunSpec
from tune_sgd.training import health
from tune_sgd.training.backward_calls import Backward
from tune_sgd.training.gradients import Weight, as_weight
from tune_sgd.training.joins import Reader, watching_joins
from tune_sgd.training.lockstep_run import LockstepRun
from tune_sgd.training.results import RESERVED, LossKeys, ResultBuilder
from tune_sgd.training.section import CheckpointSection
from tune_sgd.utils.metrics import plain
from tune_sgd.utils.seeding import derive_seed, seed_all

_S = TypeVar("_S", bound=FrameworkSettings)


_TRAINING_LOSS = "(train[_/])?loss(_epoch|_step)?"
_HELD_OUT_LOSS = r"(val|valid|validation|eval)[_/]loss(_epoch)?(/dataloader_idx_\d+)?"


class Fit(LockstepCall[_S]):
    """A subclass's `train` calls `adopt`, then `begin`, and then `pause` at each result.

    The weights, optimizers and schedules are saved as in any trial, so on a restore the current
    config decides the hyperparameters. The user's own seed may replace `seed`.
    """

    #: Its field in a checkpoint.
    field: ClassVar[str]
    #: Set by `train`, as soon as the creator has returned the model.
    scored: ScoredWeights

    def __init__(
        self,
        spec: RunSpec[_S],
        saved: dict[str, Any] | None,
        group: Communicator,
        thread: JobThread,
    ) -> None:
        super().__init__(spec, saved, group, thread)
        held_out = [_HELD_OUT_LOSS, *(re.escape(k) for k in spec.trial.metrics if "loss" in k)]
        losses = LossKeys(_TRAINING_LOSS, "|".join(held_out))
        self.results = ResultBuilder(spec.trial, group.rank, losses)
        self.results.worst = spec.settings.worst or {}
        self.run = LockstepRun(group, self.seed, split_config(self.config), self.results)
        self.comm = self.run.comm
        self.strategy = self.run.strategy
        self.state = self.run.state
        self.gradients = self.run.gradients
        self.strategy.checkpoint_frozen = getattr(spec.settings, "checkpoint_frozen", True)
        self.run.statistics.wanted = spec.settings.sync_batch_norm
        #: The batch that is being trained on, and what the user says that its loss is a mean over.
        self._batch: LocalBatch | None = None
        self.declared: Weight | None = None
        self.is_evaluating = False
        self.has_begun = False
        #: The framework's own part of the checkpoint, until `begin` has loaded the rest.
        self.saved_trainer: Any = decode(saved[self.field]["trainer"]) if saved else None
        self.places = loaded_places(saved[self.field]["places"]) if saved else []
        if saved:
            self.state.position = Position.from_state_dict(saved[self.field]["position"], 0, 1)

    @abc.abstractmethod
    def train(self) -> None:
        """Builds the trainer, and trains."""

    @abc.abstractmethod
    def take_logged(self) -> dict[str, Any]:
        """Collective. What was logged since the last call."""

    @abc.abstractmethod
    def trainer_state(self) -> dict[str, Any]:
        """Collective. What the trainer needs to go on, beside the model and its optimizers."""

    def on_resume(self) -> None:
        """Collective. Called by `begin`, just before it loads the weights and the attributes."""

    @property
    def batch(self) -> LocalBatch | None:
        return self._batch

    @batch.setter
    def batch(self, batch: LocalBatch | None) -> None:
        self._batch = batch
        self.run.train_on(batch)

    @property
    def position(self) -> Position:
        return self.state.position

    def adopt(
        self, model: nn.Module, optimizers: Sequence[Optimizer], schedulers: Iterable[Any]
    ) -> None:
        """Collective. Registers the model, optimizers and schedulers.

        Their current values are the baseline that a restore compares with.
        """
        strategy = self.strategy
        comm = self.comm.at("the start of training")
        refuse_lazy_layers(model)
        strategy.place([model])
        strategy.models.append(model)
        for optimizer in optimizers:
            strategy.add_optimizer(optimizer)
        strategy.set_up_optimizers(optimizers)
        self.state.schedulers.extend(schedulers)
        self.state.finish_building("manual")
        # Ranks on different hardware may round a score differently, and so cut at different times.
        self.state.schedule.reduce = lambda score: comm.gather(plain(score))[0]
        self._section = CheckpointSection(self.field, self.state)

    def reloads_data(self) -> bool:
        """Whether later epochs may have other data, so that a restore cannot compare it."""
        return False

    def begin(self, roots: Roots, others: Iterable[Any]) -> None:
        """Collective. Loads the checkpoint, and waits for the first iteration. See `Attributes`."""
        self.attributes = Attributes(self.state, roots, others)
        if not self.reloads_data():
            self.state.data.note(self.run.loaders, self.comm, self.spec.trial)
        if self.saved is not None:
            own = self.saved[self.field]
            self.attributes.remembered = copy.deepcopy(own.get("remembered", {}))
            add_masks(self.strategy.models[0], self.saved["models"][0])
            self.on_resume()
            self._section.load_state_dict(self.saved)
            self.attributes.load_state_dict(own["attributes"])
            if own.get("is_scored"):
                self.scored.load(self.saved)
        self.has_begun = True
        self.saved = None
        self.saved_trainer = None
        self.run.evaluation_s = 0.0  # A sanity check is part of the setup.
        self.thread.pause()

    def pause(self) -> None:
        """Collective. Hands a result to Tune, and returns when the next is wanted."""
        self.run.settle("the end of an iteration")
        self.thread.pause()

    def take_metrics(self) -> dict[str, Any]:
        logged = self.take_logged()
        for key in logged.keys() & RESERVED:
            raise SettingsError(f"A metric cannot be named {key!r}. Log it under another name.")
        return logged

    def has_news(self, metrics: dict[str, Any]) -> bool:
        # A trainer need not log anything, so its steps count as news too.
        return bool(metrics) or self.moment().global_step != self.results.moment.global_step

    def state_dict(self, wanted: bool) -> dict[str, Any] | None:
        self.comm.at("a checkpoint")
        trainer = self.trainer_state()
        own: dict[str, Any] = {
            "places": saved_places(self.places),
            "attributes": self.attributes.state_dict(),
            "remembered": self.attributes.remembered,
            "is_scored": bool(self.scored),
            "trainer": encode(trainer, "The trainer's state", exact=True) if wanted else None,
        }
        state = self._section.state_dict(wanted, own)
        if state is None:
            return None
        # A LightningModule's own attributes, such as a temperature that it has annealed.
        changed = own["attributes"][0].get("module", {})
        state["model_attributes"][0] |= {
            path[0]: changed[path] for path in changed if len(path) == 1
        }
        if scored := self.scored.in_place_of(state["models"][0]):
            state["inference"] = [scored]
        return state

    def seed_step(self) -> None:
        self.seed_alike("step", self.comm.rank)

    def seed_alike(self, *parts: int | str) -> None:
        """Between steps the ranks draw alike, so that they make the same random decisions."""
        position = self.position.epoch, self.position.batch
        seed_all(derive_seed(self.seed, *position, *parts))

    def declared_weight(self, owner: Any, batch: Any) -> Weight | None:
        """What the user's method `loss_weight` says of this batch, if there is one."""
        # On the class, since the name is a common one for an attribute.
        if not callable(getattr(type(owner), "loss_weight", None)):
            return None
        returned = plain(owner.loss_weight(batch))
        if (weight := as_weight(returned)) is None:
            raise SettingsError(
                f"{type(owner).__name__}.loss_weight returned {returned!r}. Expected what the "
                "batch's loss is a mean over, such as its count of tokens, or 'sum'."
            )
        return weight

    def watching(self, reader: Reader) -> AbstractContextManager[None]:
        """Around the framework's training method."""
        return watching_joins(reader) if self.comm.size > 1 else nullcontext()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Collective. Around an evaluation, which a diverged model makes with zero weights."""
        start = time.perf_counter()
        models = self.strategy.models
        with ExitStack() as stack:
            self.strategy.buffers.share(self.comm.at("an evaluation"))
            if not health.weights_are_finite(self.comm.gather(health.weight_norms(models)), models):
                stack.enter_context(health.zeroed_weights(models))
                stack.callback(self.scored.forget)
            self.is_evaluating = True
            stack.callback(setattr, self, "is_evaluating", False)
            yield
        self.run.evaluation_s += time.perf_counter() - start

    def _run(self) -> None:
        seed_all(self.seed)
        with self.run.watcher.watching(self._backward, lambda: self.batch is not None):
            self.train()
        self.run.settle("the end of an iteration")

    def _backward(self, call: Backward) -> None:
        if self.is_evaluating or not self.strategy.models:
            call.run()  # As for a saliency map. Nothing is trained, and the ranks need not agree.
        else:
            self.gradients.declared = self.declared
            self.gradients.backward(call, self.batch, False)

"""`Fit`: one call of a framework's training method, in a thread that pauses at each result."""

import abc
import time
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from torch import nn
from torch.optim import Optimizer

from tune_sgd.checkpoint.encoding import decode, encode, split_config
from tune_sgd.data.loader import ShardedLoader
from tune_sgd.data.position import Position
from tune_sgd.data.splitting import LocalBatch
from tune_sgd.distributed.communicator import Communicator
from tune_sgd.errors import SettingsError
from tune_sgd.runners.framework.attributes import Attributes, Roots
from tune_sgd.runners.framework.feeds import loaded_places, saved_places
from tune_sgd.runners.framework.results import Moment, Results
from tune_sgd.runners.framework.settings import FrameworkSettings
from tune_sgd.runners.paused_thread import LoopThread, PausedThread
from tune_sgd.settings.spec import RunSpec
from tune_sgd.strategies.after_backward import AfterBackwardStrategy
from tune_sgd.strategies.backward_calls import Backward, intercepting
from tune_sgd.training import health
from tune_sgd.training.added_groups import AddedGroups
from tune_sgd.training.gradients import Gradients, Weight
from tune_sgd.training.lockstep import Lockstep
from tune_sgd.training.loss_check import LossCheck
from tune_sgd.training.modes import in_eval_mode, set_eval_mode
from tune_sgd.training.state import FIELDS, TrainState
from tune_sgd.utils.metrics import is_number, plain
from tune_sgd.utils.seeding import derive_seed, seed_all
from tune_sgd.utils.timeline import Timeline

_S = TypeVar("_S", bound=FrameworkSettings)


class Fit(abc.ABC, Generic[_S]):
    """A subclass's `run` calls `adopt`, then `begin`, and then `pause` at each result.

    The model stays bare: each `backward()` is averaged as in a training function. The weights,
    optimizers and schedules are saved as in any trial, so they follow the restore rule.
    """

    #: Its field in a checkpoint.
    field: ClassVar[str]
    #: The user's class that may have the method `loss_weight`.
    hook_owner: ClassVar[str]

    def __init__(
        self,
        spec: RunSpec[_S],
        saved: dict[str, Any] | None,
        group: Communicator,
        thread: LoopThread,
    ) -> None:
        self.spec, self.config = spec, spec.load_config()
        self.comm = Lockstep(group, lambda: (self.position.epoch, self.position.global_step))
        self.strategy = AfterBackwardStrategy(self.comm, Timeline())
        self.strategy.checkpoint_frozen = getattr(spec.settings, "checkpoint_frozen", True)
        seed = saved["seed"] if saved else spec.seed
        self.state = TrainState(self.strategy, split_config(self.config), seed)
        fix = f"Give your {self.hook_owner} a method loss_weight(self, batch) that returns"
        check = LossCheck(fix, f"Use reduction='mean'. Or: {fix} 'sum'.")
        self.gradients = Gradients(self.strategy, self.comm, check)
        self.results = Results(self.state, spec.trial, spec.settings.worst or {})
        #: Decides the order of the data and the random layers. The user's own seed replaces it.
        self.seed = seed
        #: The batch that is being trained on, and what the user says that its loss is a mean over.
        self.batch: LocalBatch | None = None
        self.declared: Weight | None = None
        self.is_evaluating = self.has_returned = False
        self.loaders: weakref.WeakSet[ShardedLoader] = weakref.WeakSet()
        #: The checkpoint, and the framework's own part of it, until `begin` has loaded them.
        self.saved = saved
        self.saved_trainer: Any = decode(saved[self.field]["trainer"]) if saved else None
        self.places = loaded_places(saved[self.field]["places"]) if saved else []
        if saved:
            self.state.position = Position.from_state_dict(saved[self.field]["position"], 0, 1)
        self.thread = PausedThread(self._run, group.device, thread)

    @abc.abstractmethod
    def run(self) -> None:
        """Builds the trainer, and trains."""

    @abc.abstractmethod
    def take_logged(self) -> dict[str, Any]:
        """Collective. What was logged since the last call."""

    @abc.abstractmethod
    def moment(self) -> Moment:
        """Where the trainer stands, as it counts."""

    @abc.abstractmethod
    def limit(self) -> Moment:
        """Where it would end. Either count may be infinite."""

    @abc.abstractmethod
    def trainer_state(self) -> dict[str, Any]:
        """Collective. What the trainer needs to go on, beside the model and its optimizers."""

    @abc.abstractmethod
    def export(self, folder: Path) -> None:
        """Collective. Rank 0 writes the files that the framework's own loader opens."""

    @property
    def position(self) -> Position:
        return self.state.position

    def adopt(self, model: nn.Module, optimizers: Sequence[Optimizer], schedulers: Any) -> None:
        """Collective. Takes the objects as they are now for what the config builds."""
        strategy, comm = self.strategy, self.comm.at("the start of training")
        strategy.place([model])
        strategy.models.append(model)
        for optimizer in optimizers:
            strategy.add_optimizer(optimizer)
        strategy.set_up_optimizers(optimizers)
        self.state.schedulers.extend(schedulers)
        self.state.finish_building("manual")
        # Ranks on different hardware may round a score differently, and so cut at different times.
        self.state.schedule.reduce = lambda score: comm.gather(plain(score))[0]
        self._groups = AddedGroups(self.state)

    def begin(self, roots: Roots, others: Iterable[Any]) -> None:
        """Collective. Loads the checkpoint, and waits for the first iteration. See `Attributes`."""
        self._attributes = Attributes(self.state, roots, others)
        if self.saved is not None:
            section = self.saved[self.field]
            self._groups.restore(section)
            self.state.load_state_dict({**self.saved, **section})
            set_eval_mode(self.strategy.models, section["in_eval_mode"])
            self._attributes.load_state_dict(section["attributes"])
            self.results.load_state_dict(decode(section["last_result"]))
        self.saved = self.saved_trainer = None
        self.results.evaluation_s = 0.0  # A sanity check is part of the setup.
        self.thread.pause()

    def pause(self) -> None:
        """Collective. Hands a result to Tune, and returns when the next is wanted."""
        self._settle()
        self.thread.pause()

    def iterate(self) -> dict[str, Any]:
        if self.state.diverged:
            return self.results.skip(self.moment() if self.has_returned else self.limit())
        start = time.perf_counter()
        self.has_returned = self.has_returned or self.thread.advance()
        self.comm.at("a result")
        logged, elapsed_s = self.take_logged(), time.perf_counter() - start
        return self.results.take(logged, self.moment(), self.has_returned, elapsed_s)

    def state_dict(self, wanted: bool) -> dict[str, Any] | None:
        """Collective."""
        self.comm.at("a checkpoint")
        trainer, attributes = self.trainer_state(), self._attributes.state_dict()
        if (state := self.state.state_dict(wanted, None)) is None:
            return None
        state[self.field] = {name: state.pop(name) for name in (*FIELDS, "learned")} | {
            "in_eval_mode": in_eval_mode(self.strategy.models),
            "built_groups": self._groups.built,
            "places": saved_places(self.places),
            "attributes": attributes,
            "last_result": encode(self.results.state_dict(), "The last result"),
            "trainer": encode(trainer, "The trainer's state", exact=True),
        }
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
        weight = plain(owner.loss_weight(batch))
        if weight != "sum" and not (is_number(weight) and weight >= 0):
            raise SettingsError(
                f"{type(owner).__name__}.loss_weight returned {weight!r}. Expected what the "
                "batch's loss is a mean over, such as its count of tokens, or 'sum'."
            )
        return "sum" if weight == "sum" else float(weight)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Collective. Around an evaluation, which a diverged model makes with zero weights."""
        start, models = time.perf_counter(), self.strategy.models
        with ExitStack() as stack:
            self.strategy.buffers.share(self.comm.at("an evaluation"))
            if not health.weights_are_finite(self.comm.gather(health.weight_norms(models)), models):
                stack.enter_context(health.zeroed_weights(models))
            self.is_evaluating = True
            stack.callback(setattr, self, "is_evaluating", False)
            yield
        self.results.evaluation_s += time.perf_counter() - start

    def _run(self) -> None:
        seed_all(self.seed)
        with intercepting(self._backward):
            self.run()
        self._settle()

    def _backward(self, call: Backward) -> None:
        if self.is_evaluating or not self.strategy.models:
            call.run()  # As for a saliency map. Nothing is trained, and the ranks need not agree.
        else:
            self.gradients.declared = self.declared
            self.gradients.backward(call, self.batch, False)

    def _settle(self) -> None:
        """Makes the ranks alike in all that a checkpoint holds once."""
        self.comm.at("the end of an iteration")
        self.gradients.settle()
        self.strategy.buffers.share(self.comm)

"""`Strategy`: backward, unscale, clip and update on one replica. Subclasses add the exchange."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from tune_sgd.checkpoint import frozen, weights
from tune_sgd.distributed.communicator import Communicator
from tune_sgd.errors import SettingsError
from tune_sgd.settings.groups import StrategySettings
from tune_sgd.strategies.clipping import clip, clip_inside_step, parameters_of
from tune_sgd.strategies.precision import Precision
from tune_sgd.strategies.replication import Buffers, replicate
from tune_sgd.utils import meta_init
from tune_sgd.utils.timeline import Timeline

Models = Sequence[nn.Module]


class Strategy:
    """Sets up the models, turns losses into updates, and saves and loads what they change.

    This class serves a lone replica. The default operator uses `managed_step` and `backward`. An
    operator with its own step calls `loss.backward()` and `optimizer.step()`, and hooks on the
    models and optimizers keep the settings in force.
    """

    #: Whether each rank holds only a part of the weights, so that saving needs all ranks.
    is_sharded = False

    def __init__(
        self, models: Models, comm: Communicator, settings: StrategySettings, timeline: Timeline
    ) -> None:
        self.models = list(models)
        self.optimizers: list[Optimizer] = []
        self.comm = comm
        self.settings = settings
        self.timeline = timeline
        self.precision = Precision(settings.precision, comm.device)
        #: The weight of this rank's gradient in the current step: its fraction of the batch.
        self.share = 1.0
        #: What a managed step's loss is multiplied by before its backward pass.
        self.loss_factor = 1.0
        #: Whether a backward pass may hold collectives, which need `share` before it runs.
        self.is_coupled = False
        #: Whether the ranks have called different synchronized layers in this step.
        self.has_parted = False
        #: True from `begin_step` to `end_step`.
        self.in_step = False
        #: True inside `managed_step`, where the hooks for the user's own steps do nothing.
        self.managing = False
        self.has_managed = False
        #: Whether the user's own code makes steps, and so may carry gradients from one to the next.
        self.keeps_gradients = False
        self.updates = 0
        #: Called with an optimizer's index, around each of its steps.
        self.before_update: Callable[[int], None] = lambda index: None
        self.after_update: Callable[[int], None] = lambda index: None
        self._intercepted: list[Optimizer] = []
        #: The optimizers' parameters that are in no model, such as a loss's own.
        self._loose: list[torch.Tensor] = []
        self.operator_name = "the user's code"
        #: If False, checkpoints leave out the frozen weights whose digests are still as `built`.
        self.checkpoint_frozen = True
        self.built: dict[nn.Module, frozen.Digests] = {}
        #: Module classes, or their names, that FSDP shards one at a time.
        self.fsdp_wrap: Sequence[type | str] = ()

    def set_up_models(self) -> None:
        """Collective. Places the models, before any optimizer is built on their parameters."""
        self.place(self.models)

    def place(self, models: Models) -> None:
        """Collective. Moves the models to this rank's device, and gives them rank 0's weights."""
        for model in models:
            meta_init.materialize(model)
        alike = set()
        for model in () if self.checkpoint_frozen else models:
            state = weights.state_of(model, keep_vars=True)
            first, *others = self.comm.gather(frozen.digests_of(state))
            self.built[model] = first
            alike |= {
                state[name]
                for name, digest in first.items()
                if name in state and all(other.get(name) == digest for other in others)
            }
        replicate(models, self.comm, alike)

    def set_up_optimizers(self, optimizers: Sequence[Optimizer]) -> None:
        self.optimizers = list(optimizers)
        self.buffers = Buffers(self.models)

    def follow_optimizers(self) -> None:
        """Collective. Registers the optimizers and parameters added since the last call."""
        for index, optimizer in enumerate(self.optimizers):
            if optimizer not in self._intercepted:
                self._intercepted.append(optimizer)
                self._intercept_step(index, optimizer)
        known = set(self._loose)
        if new := [parameter for parameter in self.loose_parameters() if parameter not in known]:
            self.comm.broadcast(new)
            self._loose += new
            for parameter in new if self.comm.size > 1 else ():
                hook_gradient(parameter, self._average_for_user)

    def loose_parameters(self) -> list[torch.Tensor]:
        """The parameters that an optimizer trains but no model holds."""
        inside = {parameter for model in self.models for parameter in model.parameters()}
        trained = dict.fromkeys(p for each in self.optimizers for p in parameters_of(each))
        return [parameter for parameter in trained if parameter not in inside]

    def with_pending_gradients(self, parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        """The parameters whose gradients a later step may read, so that a checkpoint needs them."""
        return [p for p in parameters if self.keeps_gradients and p.grad is not None]

    def watch_user_steps(self, operator_name: str, micro_batches: bool) -> None:
        """Prepares for an operator that may call `backward()` itself."""
        self.operator_name = operator_name

    def attach(self, comm: Communicator) -> None:
        """Switches to a new process group of the same ranks."""
        self.comm = comm

    def detach(self) -> None:
        """Drops all references to the process group, so that destroying it closes its sockets."""

    def begin_step(self, share: float) -> None:
        self.share = share
        self.in_step = True

    def end_step(self) -> None:
        self.in_step = False

    def padding_passes(self, passes: int) -> int:
        """Collective. How many passes of weight 0 this rank needs to keep up with the others."""
        return 0

    def managed_step(self, learn: Callable[..., torch.Tensor], *args: Any) -> torch.Tensor:
        """Clears the gradients, calls `learn(*args)` for a backward pass and a loss, and steps."""
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                for parameter in group["params"]:
                    parameter.grad = None
        self.managing = True
        self.has_managed = True
        try:
            loss = learn(*args)
            with self.precision.autocast(False):
                self.buffers.tables.share(self.comm)
                self._update()
            return loss
        finally:
            self.managing = False

    def backward(self, loss: torch.Tensor, last: bool = True) -> None:
        """Adds the gradient of `loss`. Only a step's `last` pass may start an exchange."""
        precision = self.precision
        if self.loss_factor != 1:
            loss = loss * self.loss_factor
        with self.timeline.span("backward"), precision.autocast(False):
            (precision.scaler.scale(loss) if precision.scales_loss else loss).backward()

    def model_states(self, wanted: bool) -> list[dict[str, Any]]:
        """Each model's weights for a checkpoint, or an empty list if they are not `wanted`."""
        return [weights.weights_of(model, self.built.get(model)) for model in self.models if wanted]

    def states_of_copies(self, copies: Models, originals: Models) -> list[dict[str, Any]]:
        """As `model_states`, for copies of the `originals`, such as their moving averages."""
        built = itertools.chain(map(self.built.get, originals), itertools.repeat(None))
        return list(map(weights.weights_of, copies, built))

    def load_model_states(self, states: weights.Weights, changed: Collection[str]) -> None:
        weights.load_weights(self.models, states, changed)
        self.buffers.refresh()

    def optimizer_states(self) -> list[dict[str, Any]]:
        """Each optimizer's `state_dict()`. Call it on every rank; rank 0 gets the whole state."""
        return [optimizer.state_dict() for optimizer in self.optimizers]

    def load_optimizer_states(self, states: Sequence[dict[str, Any]]) -> None:
        for optimizer, state in zip(self.optimizers, states, strict=True):
            optimizer.load_state_dict(state)

    def _update(self) -> None:
        if self._loose and self.comm.size > 1:
            self._average_loose_gradients()
        with self.timeline.span("update"):
            optimizers = list(filter(_has_gradients, self.optimizers))
            if self.settings.max_grad_norm is not None:
                for optimizer in optimizers:
                    self.precision.scaler.unscale_(optimizer)
                clip(optimizers, self.settings.max_grad_norm)
            self.precision.step(optimizers)

    def _average_loose_gradients(self) -> None:
        ranks = self.comm.gather([parameter.grad is not None for parameter in self._loose])
        for parameter, *used in zip(self._loose, *ranks, strict=True):
            if any(used):
                own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                parameter.grad = self._averaged(own)

    def _average_for_user(self, gradient: torch.Tensor) -> torch.Tensor:
        return self._averaged(gradient) if self.in_step and not self.managing else gradient

    def _averaged(self, gradient: torch.Tensor) -> torch.Tensor:
        return self.comm.total(gradient.to_dense(), self.share)

    def _intercept_step(self, index: int, optimizer: Optimizer) -> None:
        # torch's step hooks will not do: wrappers often lack them, and subclasses run them twice.
        original = optimizer.step

        @functools.wraps(original)
        def step(*args: Any, **kwargs: Any) -> Any:
            self.before_update(index)
            self.updates += 1
            if self.managing:
                result = original(*args, **kwargs)
            else:
                result = self._user_step(optimizer, original, *args, **kwargs)
            self.after_update(index)
            return result

        # Keeps a scheduler that is built later from wrapping `step` again.
        step._wrapped_by_lr_sched = True  # type: ignore[attr-defined]
        optimizer.step = step  # type: ignore[method-assign]

    def _user_step(self, optimizer: Optimizer, step: Any, *args: Any, **kwargs: Any) -> Any:
        """Runs an `optimizer.step()` that the operator called, with clipping and no autocast."""
        self.precision.check_user_step()
        max_norm = self.settings.max_grad_norm
        in_autocast = torch.is_autocast_enabled(self.comm.device.type)
        closure: Any = kwargs.get("closure", args[0] if args else None)

        def clipping_closure(*args: Any, **kwargs: Any) -> Any:
            with self.precision.autocast(in_autocast):
                loss = closure(*args, **kwargs)
            self.buffers.tables.share(self.comm)
            clip_inside_step(optimizer, max_norm)
            return loss

        if callable(closure) and "closure" in kwargs:
            kwargs["closure"] = clipping_closure
        elif callable(closure):
            args = (clipping_closure, *args[1:])
        with self.precision.autocast(False):
            self.buffers.tables.share(self.comm)
            clip_inside_step(optimizer, max_norm)
            return step(*args, **kwargs)


def _has_gradients(optimizer: Optimizer) -> bool:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is not None:
                return True
    return False


def hook_gradient(parameter: torch.Tensor, hook: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """As `register_hook`, but also for a frozen parameter, which may be unfrozen later."""
    trains = parameter.requires_grad
    parameter.requires_grad_(True).register_hook(hook)
    parameter.requires_grad_(trains)


def unused_parameters_error(models: Models) -> SettingsError:
    named = (pair for model in models for pair in model.named_parameters())
    names = [name for name, p in named if p.requires_grad and p.grad is None]
    return SettingsError(
        f"Some parameters got no gradient in this step ({', '.join(names[:5])}), so the ranks "
        "cannot average them. Set find_unused_parameters=True, or freeze them with "
        "requires_grad_(False)."
    )

"""strategy="ps": each rank averages, updates and publishes its own shards of the weights."""

import collections
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import optim

from tune_sgd.errors import SettingsError
from tune_sgd.strategies.base import Strategy, unused_parameters_error
from tune_sgd.strategies.clipping import clip_shards, own_norm, parameters_of
from tune_sgd.strategies.shards import Exchange, ShardPart, flattened, split_into_rounds

DEFAULT_SHARD_BYTES = 8 << 20

#: Optimizers that update each element on its own, so that they can update a slice alone.
ELEMENTWISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.Adadelta, optim.Adagrad, optim.RMSprop, optim.Rprop, optim.ASGD),
)
ANY_ELEMENTWISE = f"one of {', '.join(kind.__name__ for kind in ELEMENTWISE)}"
#: The keys of their state that have one value for a whole parameter.
_COUNTERS = frozenset({"step", "mu_product", "eta", "mu"})

#: For each optimizer, the state of the parts that one rank updates.
_PartStates = list[dict[ShardPart, dict[str, Any]]]
#: For each parameter group, its parameters' ids, addresses and `requires_grad`.
_Survey = list[list[tuple[int, int, bool]]]


class ParameterServerStrategy(Strategy):
    """During an update, each optimizer's groups hold this rank's slices of their parameters."""

    def set_up_optimizers(self, optimizers: Sequence[optim.Optimizer]) -> None:
        super().set_up_optimizers(optimizers)
        for optimizer in self.optimizers:
            if type(optimizer) not in ELEMENTWISE:
                raise _refusal(f"the optimizer {type(optimizer).__name__}", ANY_ELEMENTWISE)
        # Under fp16, an extra gradient for each optimizer. It is not finite on any rank if a
        # shard overflowed on any, so that all scalers skip the step together.
        self._sentinels = [torch.zeros(1, device=self.comm.device) for _ in self.optimizers]
        self._lay_out()

    def optimizer_states(self) -> list[dict[str, Any]]:
        ranks = self.comm.gather_on_first(self._part_states())
        if ranks is None:
            return []
        sharded = [optimizer.state for optimizer in self.optimizers]
        try:
            self._install_whole_states(ranks)
            return super().optimizer_states()
        finally:
            for optimizer, state in zip(self.optimizers, sharded, strict=True):
                optimizer.state = state

    def load_optimizer_states(self, states: Sequence[dict[str, Any]]) -> None:
        # The whole state stays on the CPU. Loading it would put all of it on every GPU.
        super().load_optimizer_states([saved | {"state": {}} for saved in states])
        for optimizer, saved in zip(self.optimizers, states, strict=True):
            numbers = (number for group in saved["param_groups"] for number in group["params"])
            for number, parameter in zip(numbers, parameters_of(optimizer), strict=True):
                if number in saved["state"]:
                    optimizer.state[parameter] = saved["state"][number]
        self._shard_states()

    def _update(self) -> None:
        for optimizer in self.optimizers:
            # A hook would run while each rank has updated only its own shards.
            if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
                raise _refusal(
                    "an optimizer with a step hook",
                    "an operator whose train_batch does that work after calling the default",
                )
        if self._survey() != self._surveyed:
            self._follow_parameters()
        with self.timeline.span("exchange"):
            self._average_gradients()
        with self.timeline.span("update"):
            self._step_slices()
        with self.timeline.span("exchange"):
            for exchange in self._exchanges:
                exchange.publish(self.comm)

    def _user_step(self, optimizer: optim.Optimizer, step: Any, *args: Any, **kwargs: Any) -> Any:
        raise _refusal(
            f"{self.operator_name}, which calls optimizer.step() itself",
            "an operator that overrides only compute_loss",
        )

    def _lay_out(self) -> None:
        """Shards the parameters. The optimizers' states are whole before, and sharded after."""
        owners = [(p, each) for each in self.optimizers for p in parameters_of(each)]
        if len({parameter for parameter, _ in owners}) < len(owners):
            raise _refusal("a parameter that is in two optimizers", "one optimizer for it")
        owners = [(p, each) for p, each in owners if p.requires_grad or each.state.get(p)]
        self._parameters = [parameter for parameter, _ in owners]
        self._numbers = {parameter: number for number, parameter in enumerate(self._parameters)}
        self._surveyed: _Survey | None = None
        self._exchanges: list[Exchange] = []
        self._gradients: dict[ShardPart, torch.Tensor] = {}
        most_bytes = self.settings.grad_shard_bytes or DEFAULT_SHARD_BYTES
        most_bytes = min(most_bytes, (self.comm.round_bytes or 2**62) // self.comm.size)
        for dtype in dict.fromkeys(parameter.dtype for parameter in self._parameters):
            sizes = {n: p.numel() for n, p in enumerate(self._parameters) if p.dtype == dtype}
            most = max(1, most_bytes // dtype.itemsize)
            for round_ in split_into_rounds(sizes, self.comm.size, most):
                exchange = Exchange(round_, dtype, self.comm)
                self._exchanges.append(exchange)
                self._gradients |= exchange.averages

        self._slices = {part: gradient.detach() for part, gradient in self._gradients.items()}
        self._own: dict[int, list[torch.Tensor]] = collections.defaultdict(list)
        self._point_at_parameters()
        whole = {optimizer: optimizer.state for optimizer in self.optimizers}
        for optimizer in self.optimizers:
            optimizer.state = collections.defaultdict(dict)
        for part, piece in self._slices.items():
            parameter, optimizer = owners[part.parameter]
            self._own[part.parameter].append(piece)
            if state := whole[optimizer].get(parameter):
                optimizer.state[piece] = {k: _cut(k, v, parameter, part) for k, v in state.items()}

    def _shard_states(self) -> None:
        """Cuts whole states on the CPU, and has each optimizer move its slices to their device."""
        self._lay_out()
        with self._holding(self._slices_of_groups()):
            super().load_optimizer_states(super().optimizer_states())

    def _slices_of_groups(self) -> list[list[torch.Tensor]]:
        return [
            [s for p in group["params"] for s in self._own.get(self._numbers.get(p, -1), ())]
            for group in self._groups()
        ]

    @contextmanager
    def _holding(self, slices_by_group: list[list[torch.Tensor]]) -> Iterator[None]:
        """In this block the optimizers' groups hold the slices, in place of the parameters."""
        whole = [group["params"] for group in self._groups()]
        for group, slices in zip(self._groups(), slices_by_group, strict=True):
            group["params"] = slices
        try:
            yield
        finally:
            for group, parameters in zip(self._groups(), whole, strict=True):
                group["params"] = parameters

    def _point_at_parameters(self) -> None:
        flats = [flattened(parameter.detach(), parameter) for parameter in self._parameters]
        if any(p.data_ptr() != f.data_ptr() for p, f in zip(self._parameters, flats, strict=True)):
            raise _refusal("a parameter whose memory has gaps", "parameter.contiguous()")
        for exchange in self._exchanges:
            exchange.point_at(flats)
        for part, piece in self._slices.items():
            piece.data = part.of(flats)

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def _survey(self) -> _Survey:
        groups = (group["params"] for group in self._groups())
        return [[(id(p), p.data_ptr(), p.requires_grad) for p in group] for group in groups]

    def _follow_parameters(self) -> None:
        """Adapts to parameters that were unfrozen, added or moved, as cuDNN moves an RNN's."""
        everything = (p for optimizer in self.optimizers for p in parameters_of(optimizer))
        if any(p.requires_grad and p not in self._numbers for p in everything):
            self._install_whole_states(self.comm.gather(self._part_states()))
            self._shard_states()
        else:
            self._point_at_parameters()
        self._slices_by_group = self._slices_of_groups()
        self._surveyed = self._survey()
        self._used: list[bool] | None = None

    def _follow_use(self, used: list[bool]) -> None:
        """Arranges for only the parameters that got a gradient on some rank to be updated."""
        if not self.settings.find_unused_parameters and any(
            p.requires_grad and not has for p, has in zip(self._parameters, used, strict=True)
        ):
            raise unused_parameters_error(self.models)
        for part, piece in self._slices.items():
            piece.grad = self._gradients[part] if used[part.parameter] else None
        reached = {p for p, is_used in zip(self._parameters, used, strict=True) if is_used}
        self._served = [o for o in self.optimizers if not reached.isdisjoint(parameters_of(o))]
        self._used = used

    def _average_gradients(self) -> None:
        gradients = [parameter.grad for parameter in self._parameters]
        used = [gradient is not None for gradient in gradients]
        if self.settings.find_unused_parameters:
            used = [any(ranks) for ranks in zip(*self.comm.gather(bytes(used)), strict=True)]
        if used != self._used:
            self._follow_use(used)
        flats = []
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            if gradient is None:
                gradient = torch.zeros_like(parameter)
            elif gradient.is_sparse:
                raise _refusal("sparse gradients", "dense ones")
            flats.append(flattened(gradient, parameter))
            # This rank's own gradient is not the average, so nothing may read it after the step.
            parameter.grad = None
        for exchange in self._exchanges:
            exchange.average(flats, self.share, self.comm)

    def _step_slices(self) -> None:
        with self._holding(self._slices_by_group):
            if self.precision.scales_loss:
                self._unscale(self._served)
            if self.settings.max_grad_norm is not None:
                clip_shards([*self._slices.values()], self.settings.max_grad_norm, self.comm)
            self.precision.step(self._served)

    def _unscale(self, served: list[optim.Optimizer]) -> None:
        for optimizer, sentinel in zip(served, self._sentinels, strict=False):
            # 0 times the largest value is NaN if any is not finite. This needs no GPU sync.
            flag = 0 * own_norm(parameters_of(optimizer), self.comm, math.inf)
            sentinel.grad = self.comm.total(flag.to(sentinel.dtype).view(1))
            optimizer.param_groups[0]["params"].append(sentinel)
            self.precision.scaler.unscale_(optimizer)
            optimizer.param_groups[0]["params"].pop()

    def _part_states(self) -> _PartStates:
        return [
            {
                part: {key: v.cpu() if torch.is_tensor(v) else v for key, v in state.items()}
                for part, piece in self._slices.items()
                if (state := optimizer.state.get(piece))
            }
            for optimizer in self.optimizers
        ]

    def _install_whole_states(self, ranks: list[_PartStates]) -> None:
        """Joins all ranks' parts, and makes the result each optimizer's state, on the CPU."""
        for index, optimizer in enumerate(self.optimizers):
            optimizer.state = collections.defaultdict(dict)
            for part, state in (item for rank in ranks for item in rank[index].items()):
                parameter = self._parameters[part.parameter]
                whole = optimizer.state[parameter]
                for key, value in state.items():
                    if key in _COUNTERS or not torch.is_tensor(value):
                        whole[key] = value
                        continue
                    if key not in whole:
                        whole[key] = torch.empty_like(parameter, dtype=value.dtype, device="cpu")
                    flattened(whole[key], parameter)[part.start : part.stop] = value


def _cut(key: str, value: Any, parameter: torch.Tensor, part: ShardPart) -> Any:
    if not torch.is_tensor(value):
        return value
    own = value if key in _COUNTERS else flattened(value, parameter)[part.start : part.stop]
    return own.clone()


def _refusal(what: str, instead: str) -> SettingsError:
    return SettingsError(f"strategy='ps' cannot serve {what}. Use {instead}, or strategy='ddp'.")

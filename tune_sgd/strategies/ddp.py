"""strategy="ddp": torch's DistributedDataParallel, each rank weighted by its share of a batch."""

# No `from __future__ import annotations`: DDP compares a hook's annotations as objects.

import contextlib
import inspect
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tune_sgd.distributed.communicator import Communicator
from tune_sgd.errors import SettingsError
from tune_sgd.strategies.base import Strategy, unused_parameters_error

_KEYWORDS = inspect.signature(DistributedDataParallel).parameters
#: `replication` keeps the ranks' weights and buffers alike, so DDP need not broadcast them. In
#: torch 2.6 it always does so when it is built, which changes nothing.
_NO_BROADCASTS = {
    "forward_sync_buffers" if "forward_sync_buffers" in _KEYWORDS else "broadcast_buffers": False,
    **({"init_sync": False} if "init_sync" in _KEYWORDS else {}),
}


class _PassThrough(nn.Module):
    """Holds a model's parameters and returns its input unchanged.

    DDP wraps this instead of the model, so operators see the same bare model at any worker count.
    Passing a result through it "arms" DDP: the next backward pass will exchange gradients.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, result: Any) -> Any:
        return result


class _Reducer:
    """Averages one model's gradients during a backward pass for which it was armed."""

    def __init__(self, model: nn.Module, strategy: Strategy) -> None:
        self.armed = False
        self._model = model
        self._strategy = strategy
        self._parameters = list(model.parameters())
        self._trainable: list[bool] = []
        self._under_way: list[dist.Work] = []
        self._ddp: DistributedDataParallel | None = None

    def refresh(self) -> None:
        """Builds DDP, or rebuilds it if parameters were frozen or unfrozen."""
        trainable = [parameter.requires_grad for parameter in self._parameters]
        # A wholly frozen model needs no new DDP: GANs freeze and unfreeze one in every step.
        if trainable == self._trainable or not any(trainable):
            return
        self.drop()
        settings = self._strategy.settings
        options: dict[str, Any] = {**_NO_BROADCASTS, "gradient_as_bucket_view": True}
        if settings.grad_shard_bytes:
            options["bucket_cap_mb"] = settings.grad_shard_bytes / 2**20
        options["find_unused_parameters"] = settings.find_unused_parameters
        self._ddp = DistributedDataParallel(_PassThrough(self._model), **options)
        self._ddp.register_comm_hook(self, _Reducer.exchange)
        self._trainable = trainable

    @property
    def is_ready(self) -> bool:
        return self.armed and not self._misses_parameters()

    def _misses_parameters(self) -> bool:
        """Whether a parameter was unfrozen since DDP was built, which can happen within a step."""
        pairs = zip(self._parameters, self._trainable, strict=True)
        return any(parameter.requires_grad and not known for parameter, known in pairs)

    def drop(self) -> None:
        self._ddp = None
        self._trainable = []
        self._under_way = []
        self.armed = False

    def forward_context(self) -> contextlib.AbstractContextManager[None]:
        """Makes torch.compile split its graph at DDP's buckets, as it does in DDP's own forward.

        One whole graph would give all gradients at its end, and leave no exchange to overlap.
        """
        return getattr(self._ddp, "_inside_ddp_forward", contextlib.nullcontext)()

    def arm(self, result: Any = None) -> Any:
        """Makes the next backward pass exchange gradients. Use the `result` that it returns."""
        if not any(parameter.requires_grad for parameter in self._parameters):
            self.armed = False
            return result
        if self._ddp is None or self._misses_parameters():
            self.refresh()
        assert self._ddp is not None
        self.armed = True
        return self._ddp(result)

    def exchange(self, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        gradients = bucket.buffer()
        with self._strategy.timeline.span("exchange"):
            if work := self._strategy.comm.weighted_sum(gradients, self._strategy.share):
                self._under_way.append(work)
            if bucket.is_last():
                self.armed = False
                while self._under_way:
                    self._under_way.pop().wait()
        # DDP reads no result before the last bucket's hook has returned. Chaining a callback to
        # the work instead would pass the GIL between threads, which shows in a small step.
        return _completed(gradients)


def exchange_evenly(model: DistributedDataParallel, comm: Communicator) -> None:
    """Makes a DDP that a framework built average its gradients through `comm`."""

    def average(state: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        if work := comm.weighted_sum(bucket.buffer(), 1 / comm.size):
            work.wait()
        return _completed(bucket.buffer())

    # DDP raises if it has a hook already. That hook then stays.
    with contextlib.suppress(RuntimeError):
        model.register_comm_hook(None, average)


def _completed(value: torch.Tensor) -> torch.futures.Future[torch.Tensor]:
    future: torch.futures.Future[torch.Tensor] = torch.futures.Future()
    future.set_result(value)
    return future


class DDPStrategy(Strategy):
    """Every rank gets the averaged gradient from `backward()`, and makes the whole update."""

    def set_up_models(self) -> None:
        super().set_up_models()
        self._reducers = [_Reducer(nn.ModuleList(self.models), self)]
        self._arms_early = False
        self._step_contexts = contextlib.ExitStack()

    def detach(self) -> None:
        self._step_contexts.close()
        for reducer in self._reducers:
            reducer.drop()

    def watch_user_steps(self, operator_name: str, micro_batches: bool) -> None:
        super().watch_user_steps(operator_name, micro_batches)
        # The user's step may train one model at a time, so each model gets a DDP of its own.
        _refuse_shared_parameters(self.models)
        self._reducers = [_Reducer(model, self) for model in self.models]
        for model, reducer in zip(self.models, self._reducers, strict=True):
            model.register_forward_hook(self._arming_hook(model, reducer))
        # Arming before the step covers a loss that never passes through forward(), as with
        # model.encode(x). Looking for unused parameters needs the output, and accumulating must
        # not exchange early, so those two rely on the hook.
        self._arms_early = not (self.settings.find_unused_parameters or micro_batches)

    def begin_step(self, share: float) -> None:
        super().begin_step(share)
        for reducer in self._reducers:
            reducer.refresh()
            if self._arms_early:
                reducer.arm()
        if self.comm.backend != "shm":  # Shared memory's exchange never overlaps the pass.
            self._step_contexts.enter_context(self._reducers[0].forward_context())

    def end_step(self) -> None:
        super().end_step()
        self._step_contexts.close()

    def backward(self, loss: torch.Tensor, last: bool = True) -> None:
        if last:
            for reducer in self._reducers:
                if not (self._arms_early and reducer.is_ready):
                    loss = reducer.arm(loss)
        super().backward(loss, last)
        left_waiting = last and any(reducer.armed for reducer in self._reducers)
        if left_waiting and not self.settings.find_unused_parameters:
            raise unused_parameters_error(self.models)

    def _arming_hook(self, model: nn.Module, reducer: _Reducer) -> Any:
        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def arm(module: nn.Module, inputs: Any, output: Any) -> Any:
            # A deep copy, such as a moving average, inherits the hook but is not exchanged.
            if module is not model or self.managing or not self.in_step:
                return None
            if not torch.is_grad_enabled() or (self._arms_early and reducer.is_ready):
                return None
            return reducer.arm(output)

        return arm


def _refuse_shared_parameters(models: Sequence[nn.Module]) -> None:
    parameters = [p for model in models for p in model.parameters() if p.requires_grad]
    if len(set(parameters)) < len(parameters):
        raise SettingsError(
            "Two models from model_creator share a trainable parameter, which the operator's own "
            "step would average twice. Return the shared part as a model of its own."
        )

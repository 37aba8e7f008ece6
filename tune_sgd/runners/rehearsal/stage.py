"""`Stage`: what a replica holds from the first rehearsal of a check to the last."""

import contextlib
import itertools
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import psutil
import torch
from torch import nn
from torch.ao.quantization import ObserverBase
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.utils import clip_grad
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

from tune_sgd.errors import TuneSGDError
from tune_sgd.runners.base import Runner
from tune_sgd.runners.rehearsal.chance import WithoutChance, normalize_each_sample
from tune_sgd.runners.rehearsal.notes import Iteration, Notes, Update
from tune_sgd.runners.rehearsal.quiet import keep_quiet
from tune_sgd.runners.rehearsal.sketches import sketch
from tune_sgd.runners.rehearsal.writes import Writes
from tune_sgd.settings.spec import RunSpec
from tune_sgd.strategies.clipping import parameters_of
from tune_sgd.training.mentions import mentions_in
from tune_sgd.training.user_code import user_line
from tune_sgd.utils import dtensors, memory, rehearsal
from tune_sgd.utils.rehearsal import BATCHES, Rehearsal, Running
from tune_sgd.utils.seeding import rng_fingerprint
from tune_sgd.utils.wrapping import replaced

#: In an iteration: the updates that are sketched, and those after which the run is ended. A loop
#: that makes its own batches cannot be cut short in any other way.
_SKETCHED_UPDATES = 4
_MOST_UPDATES = 24


class Stage:
    """Each run is `begin`, the runner's build, `begin_training`, its iterations, and `end`."""

    def __init__(self, scratch: str) -> None:
        self._writes = Writes(scratch)
        self._stack = contextlib.ExitStack()
        self._memory = psutil.Process().memory_info().rss

    def begin(self, plan: Rehearsal, runner: Runner[Any]) -> None:
        self._stack.close()
        running = Running(plan)
        self._running = running
        self._runner = runner
        # Two slowed ranks would wait for each other's delays, and so lengthen them without end.
        self._mode = WithoutChance(running, plan.is_slowed and not runner.comm.rank)
        self._iterations = [Iteration()]
        self._depends_on_ranks: str | None = None
        self._is_cut_off = False
        rehearsal.running = running
        stack = self._stack
        stack.callback(setattr, rehearsal, "running", None)
        keep_quiet(stack)
        self._writes.watch(stack)
        # Compiling would take far longer than the few steps.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.callback(register_optimizer_step_post_hook(self._after_update).remove)
        stack.enter_context(replaced(DataLoader, "__iter__", _cut_short(DataLoader.__iter__)))
        if plan.is_compared:
            running.in_thread = lambda: self._mode
            stack.enter_context(replaced(torch, "batch_norm", _unmixed(torch.batch_norm)))
            stack.enter_context(replaced(nn.SyncBatchNorm, "forward", _BatchNorm.forward))
            # Clipping would hide that a gradient has the wrong length.
            stack.enter_context(
                replaced(clip_grad, "_clip_grads_with_norm_", lambda *_, **__: None)
            )
            stack.enter_context(replaced(torch.autograd, "grad", _noted(torch.autograd.grad)))

    def begin_training(self) -> None:
        running = self._running
        if running.plan.jitter:
            _jitter(self._parameters(), running.plan.jitter)
        self._depends_on_ranks = _batch_statistics(self._runner.models())
        self._weights = self._sketch(self._parameters())
        running.is_training = True

    def end_iteration(self) -> None:
        iteration = self._iterations[-1]
        parameters = self._parameters()
        weights = self._sketch(parameters)
        # Freezing and unfreezing change which weights are sketched.
        is_alike = len(weights) == len(self._weights)
        iteration.change = weights - self._weights if is_alike else np.zeros(0)
        iteration.pending = self._sketch([parameter.grad for parameter in parameters])
        self._weights = weights
        self._iterations.append(Iteration())
        self._mode.shapes = 0

    def notes(self) -> Notes:
        """Call it while the run still has its memory."""
        running = self._running
        written, read_back = self._writes.take()
        is_on_gpu = self._runner.comm.device.type != "cpu"
        # By default, convolutions on a GPU round to TF32.
        is_coarse = is_on_gpu or torch.get_float32_matmul_precision() != "highest"
        per_rank = "each worker reads data of its own" if running.has_data_per_rank else None
        return Notes(
            iterations=self._iterations,
            batches=running.batches,
            widths=running.widths,
            reads=running.reads,
            lines=running.lines,
            depends_on_ranks=per_rank or self._depends_on_ranks,
            is_coarse=is_coarse or self._mode.has_seen_half,
            has_fixed_batches=running.has_fixed_batches,
            is_cut_off=self._is_cut_off,
            written=written,
            read_back=read_back,
            memory=max(0, psutil.Process().memory_info().rss - self._memory),
            free_memory=memory.available(),
        )

    def mentions(self, spec: RunSpec[Any]) -> set[str]:
        """The words in the user's code that may be keys of its config."""
        config = [each.load() for each in spec.configs]
        return mentions_in(spec.load_code().values(), holders=config)

    def end(self) -> None:
        self._stack.close()

    def close(self) -> None:
        self.end()
        self._writes.undo()

    def _parameters(self) -> list[torch.Tensor]:
        parameters = nn.ModuleList(self._runner.models()).parameters()
        return [
            each for each in parameters if each.requires_grad and not nn.parameter.is_lazy(each)
        ]

    def _sketch(self, tensors: Any) -> np.ndarray:
        running = self._running
        if not running.plan.is_compared:
            return np.zeros(0)
        return sketch(tensors, self._runner.comm.rank)

    def _after_update(self, optimizer: Optimizer, *_: Any) -> None:
        # An optimizer of inputs, as for an adversarial example, trains no model.
        parameters = [each for each in parameters_of(optimizer) if isinstance(each, nn.Parameter)]
        if not parameters:
            return
        iteration = self._iterations[-1]
        iteration.update_count += 1
        if iteration.update_count > _MOST_UPDATES:
            self._is_cut_off = True
            raise TuneSGDError(f"No result came in {_MOST_UPDATES} updates")
        if self._running.is_training and len(iteration.updates) < _SKETCHED_UPDATES:
            rates = tuple(float(group.get("lr") or 0) for group in optimizer.param_groups)
            gradients = self._sketch([parameter.grad for parameter in parameters])
            iteration.updates.append(Update(gradients, rates))
            iteration.draws = zlib.crc32(rng_fingerprint(), iteration.draws ^ self._mode.shapes)


def _jitter(parameters: list[torch.Tensor], fraction: float) -> None:
    generator = torch.Generator().manual_seed(0)
    for values in map(dtensors.local, parameters):
        # One factor for each place in the last dimension costs little, and upsets all roundings.
        noise = torch.randn(values.shape[-1:], generator=generator, device="cpu")
        values.add_(values * (noise * fraction).to(values))


def _batch_statistics(models: list[nn.Module]) -> str | None:
    """Describes a layer with statistics of a rank's part, which a rehearsal cannot replace."""
    for layer in nn.ModuleList(models).modules():
        is_scripted = isinstance(layer, torch.jit.ScriptModule) and hasattr(layer, "running_mean")
        if is_scripted or isinstance(layer, ObserverBase):
            return f"a {type(layer).__name__} takes the statistics of each worker's part"
    return None


def _cut_short(iterate: Callable[..., Any]) -> Callable[..., Any]:
    """For the loaders that the user's loop reads without this package."""

    def first_batches(loader: DataLoader[Any]) -> Iterator[Any]:
        running = rehearsal.running
        batches: Iterator[Any] = iterate(loader)
        if running is None or not running.is_training or running.is_loading:
            return batches
        is_cut = running.plan.cuts_validation or torch.is_grad_enabled()
        running.batches.append(("own", 0))
        return itertools.islice(batches, BATCHES) if is_cut else batches

    return first_batches


def _unmixed(batch_norm: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def unmixed(*args: Any, **kwargs: Any) -> torch.Tensor:
        if kwargs or not rehearsal.removes_chance():
            return batch_norm(*args, **kwargs)
        values, weight, bias, _, _, is_training, _, eps, _ = args
        return (
            normalize_each_sample(values, weight, bias, eps) if is_training else batch_norm(*args)
        )

    return unmixed


def _noted(grad: Callable[..., Any]) -> Callable[..., Any]:
    def noted(outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = list(inputs) if isinstance(inputs, Iterator) else inputs
        first = inputs[0] if isinstance(inputs, list | tuple) and inputs else inputs
        if rehearsal.running is not None and isinstance(first, nn.Parameter):
            rehearsal.running.lines["autograd.grad"] = user_line()
        return grad(outputs, inputs, *args, **kwargs)

    return noted

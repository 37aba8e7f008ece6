"""Removing chance from a rehearsal, so that one worker and several compute the same numbers."""

import sys
import time
import traceback
import zlib
from typing import Any

import torch
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from tune_sgd.training.user_code import Frames, user_frames, user_line
from tune_sgd.utils.rehearsal import Running

aten = torch.ops.aten
_HALF = (torch.float16, torch.bfloat16)
_DROPOUT_RATES = ("dropout_p", "dropout")
_LONGEST_DELAY_S = 1.0


class WithoutChance(TorchDispatchMode):
    """Turns dropout off, and gives each sample the noise that it would have in the whole batch.

    It works below autograd, and so also in scripted modules and under activation checkpointing.
    """

    supports_higher_order_operators = True

    def __init__(self, running: Running, is_slowed: bool) -> None:
        super().__init__()
        #: A checksum of the shapes that were drawn, as they would be for the whole batch.
        self.shapes = 0
        self.has_seen_half = False
        self._running = running
        self._has_seen_backward = False
        self._is_slowed = is_slowed
        self._delayed_at: float | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is aten._local_scalar_dense.default and not isinstance(args[0], torch.Tensor):
            return args[0]  # torch has unwrapped a number that a graph had saved.
        if self._is_slowed and self._running.is_training:
            self._delay()
        if not self._running.removes_chance:
            return op(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()):
            return self._draw(op, list(args), kwargs)
        result = op(*args, **kwargs)
        first = result[0] if type(result) is tuple and result else result
        if isinstance(first, torch.Tensor):
            self.has_seen_half |= first.dtype in _HALF
            if not self._has_seen_backward:
                self._note_loss(first, args)
        return result

    def _delay(self) -> None:
        """Waits twice as long as the code has taken since the last operation. Any clock sees it."""
        if self._delayed_at is not None:
            time.sleep(min(2 * (time.monotonic() - self._delayed_at), _LONGEST_DELAY_S))
        self._delayed_at = time.monotonic()

    def _note_loss(self, result: torch.Tensor, args: Any) -> None:
        """The last reduction before the first backward pass is the likely line of the loss."""
        self._has_seen_backward = torch._C._current_graph_task_id() != -1
        source = args[0] if args and not result.ndim and not self._has_seen_backward else None
        is_learned = isinstance(source, torch.Tensor) and source.requires_grad and source.ndim
        if is_learned and (frames := list(user_frames(_frames_in_replica()))):
            self._running.lines["loss"] = user_line(frames)

    def _draw(self, op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        names = [each.name for each in op._schema.arguments]
        rates = ("p",) if "dropout" in op._schema.name else _DROPOUT_RATES
        if (name := next((name for name in rates if name in names), None)) is not None:
            if names.index(name) < len(args):
                args[names.index(name)] = 0.0
            return op(*args, **kwargs | {key: 0.0 for key in kwargs if key == name})
        if op is aten.bernoulli_.float and args[0].is_floating_point():
            # Dropout divides this mask by the same probability.
            return args[0].fill_(args[1] if args[1:] else 0.5)
        rows = self._running.rows
        if op is aten.randperm.default and args[0] == len(rows):
            return torch.arange(len(rows), device=kwargs.get("device"))
        first = next((each for each in args if isinstance(each, torch.Tensor | list)), [])
        shape = [*(first if isinstance(first, list) else first.shape)]
        is_by_sample = shape[:1] == [len(rows)] and bool(rows) and "out" not in kwargs
        if is_by_sample and len(op._schema.returns) == 1:
            shape[0] = self._running.total
            whole = [shape if each is first and type(each) is list else each for each in args]
            drawn = op(*map(self._widened, whole), **kwargs)[rows]
            result = args[0].copy_(drawn) if op._schema.is_mutable else drawn
        else:
            result = op(*args, **kwargs)
        self.shapes = zlib.crc32(repr((op._schema.name, shape)).encode(), self.shapes)
        return result

    def _widened(self, value: Any) -> Any:
        """A tensor with a row for each of this rank's samples, as one for the whole batch."""
        rows = self._running.rows
        if not isinstance(value, torch.Tensor) or value.shape[:1] != (len(rows),):
            return value
        whole = value[:1].expand(self._running.total, *value.shape[1:]).contiguous()
        whole[rows] = value
        return whole


def _frames_in_replica() -> Frames:
    """Without the code that has called the replica, where no loss is computed."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") == "tune_sgd.pool.replica":
            return
        yield frame, line


def normalize_each_sample(
    input: torch.Tensor, weight: torch.Tensor | None, bias: torch.Tensor | None, eps: float
) -> torch.Tensor:
    """Stands in for BatchNorm in training. It keeps values in range, and mixes no samples."""
    values = input.to(torch.promote_types(input.dtype, torch.float32))
    values = functional.layer_norm(values, values.shape[1:], eps=eps)
    shape = -1, *[1] * (input.ndim - 2)
    values = values if weight is None else values * weight.view(shape)
    return (values if bias is None else values + bias.view(shape)).to(input.dtype)

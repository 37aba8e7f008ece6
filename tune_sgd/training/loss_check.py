"""Checking that a loss is a mean over what the ranks' gradients are weighted by.

Averaging is exact only if each part's weight is in proportion to what its loss was divided by. The
autograd graph of the loss shows that, however the user's code is written.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from tune_sgd.distributed.communicator import Communicator
from tune_sgd.errors import SettingsError, warn

_LINEAR = ("Add", "Sub", "Rsub", "Neg", "ToCopy", "Clone", "View", "Squeeze", "Unsqueeze", "Stack")
_MEAN = 1
_SUM = 2
_STEPS_A_CHECK = 100
_WEIGHT_FIX = "Override loss_weight(batch) in a TrainingOperator to return"
_SUM_FIX = "Use reduction='mean', or divide by the batch's length."


class Term(NamedTuple):
    """One of the reductions that a loss adds up."""

    #: "targets" for a class loss, "mean" for any other mean, "sum" for a loss function's sum, and
    #: "raw" for a `sum()`, which need not be over the batch.
    kind: str
    #: What it was divided by. None for a sum that never was.
    divisor: Any
    #: For a sum: the numbers that it was divided by in turn, and those that would make it a mean.
    factors: tuple[Any, ...] = ()
    counts: frozenset[int] | None = None


class ReadTerm(NamedTuple):
    """A `Term` whose tensors have been read."""

    kind: str
    #: 0 for a sum that was never divided.
    divisor: float
    #: Whether the divisor is seen to follow the batch's length.
    is_mean: bool


class LossCheck:
    """`note` each loss before its backward pass. `compare` is collective."""

    def __init__(self, weight_fix: str = _WEIGHT_FIX, sum_fix: str = _SUM_FIX) -> None:
        """The fixes end the messages. `weight_fix` goes on with "what ... is a mean over"."""
        self._weight_fix = weight_fix
        self._sum_fix = sum_fix
        #: For each backward pass of a step, the size, weight and terms of each of its parts.
        self._seen: dict[tuple[int, int], list[tuple[int, float, list[Term]]]] = {}
        self._warned = False

    def note(self, loss: torch.Tensor, place: tuple[int, int], size: int, weight: float) -> None:
        if weight and (terms := terms_of(loss, size)) is not None:
            self._seen.setdefault(place, []).append((size, weight, terms))

    def forget(self, place: tuple[int, int]) -> None:
        self._seen.pop(place, None)

    def compare_now_and_then(self, comm: Communicator, steps: int) -> None:
        """After the first step, so that a plain mistake costs no epoch, and then in batches."""
        if steps % _STEPS_A_CHECK == 1:
            self.compare(comm)

    def compare(self, comm: Communicator) -> None:
        seen = self._seen
        self._seen = {}
        own = {
            place: [(n, w, as_numbers(terms)) for n, w, terms in parts]
            for place, parts in seen.items()
        }
        ranks = comm.gather(own)
        for place in sorted({place for rank in ranks for place in rank}):
            self.judge([part for rank in ranks for part in rank.get(place, ())])

    def judge(self, parts: list[Any]) -> None:
        """For each part of one batch: its size, its weight, and its terms `as_numbers`."""
        sizes, weights, terms = zip(*parts, strict=True)
        if len(parts) < 2 or len({tuple(term.kind for term in each) for each in terms}) > 1:
            return
        by_term = list(zip(*terms, strict=True))
        columns = [(each[0].kind, [term.divisor for term in each]) for each in by_term]
        only_sums = all(kind in ("sum", "raw") for kind, _ in columns)
        wrong = []
        for kind, divisors in columns:
            is_over_batch = kind == "sum" or (kind == "raw" and only_sums and len(columns) == 1)
            if not any(divisors) and (is_over_batch or (kind == "raw" and only_sums)):
                raise self._sum_error()
            # A class loss divides by 0 in a part whose targets are all ignored.
            if not (any(divisors) if kind == "targets" else all(divisors)):
                continue
            if is_over_batch and len(set(divisors)) == 1 and divisors[0] < min(sizes):
                raise self._sum_error()  # Merely scaled, as by a count of accumulation steps.
            # A term that is alike on all ranks, such as a penalty on the weights, needs no weight.
            if not _in_proportion(divisors, weights) and (is_over_batch or len(set(divisors)) > 1):
                wrong.append((kind, divisors))
        if wrong:
            self._report(wrong, columns, weights)
        else:
            self._judge_constants(by_term, sizes[0], only_sums)

    def _judge_constants(self, by_term: list[Any], size: int, only_sums: bool) -> None:
        """Equal parts have equal divisors, so a constant is in proportion to their weights too."""
        constants = [
            each[0].divisor
            for each in by_term
            if (only_sums or each[0].kind == "sum")
            and len({term.divisor for term in each}) == 1
            and each[0].divisor
            and not all(term.is_mean for term in each)
        ]
        if not constants:
            return
        message = (
            f"The loss is a sum over a part of {size} samples, divided by {constants[0]:g}. If "
            "that is a constant, such as the global batch size, the gradient changes with the "
            f"worker count. {self._sum_fix} If it counts something in the part: "
            f"{self._weight_fix} what the loss is a mean over."
        )
        # A multiple of the length, or a fraction, may be the length times a scale.
        if len(constants) == len(by_term) and constants[0].is_integer() and constants[0] % size:
            raise SettingsError(message)
        self._warn_once(message)

    def _report(self, wrong: list[Any], columns: list[Any], weights: Any) -> None:
        divisors = wrong[0][1]
        cause = (
            f"The parts of a batch count by {_shown(weights)}, but their losses are means over "
            f"{_shown(divisors)}, as with class weights, padding or a mask. So the gradient "
            "changes with the worker count."
        )
        means = [
            each
            for _, each in columns
            if any(each) and (len(set(each)) > 1 or _in_proportion(each, weights))
        ]
        is_one_mean = all(_in_proportion(each, divisors) for each in means)
        if is_one_mean and any(kind != "mean" for kind, _ in wrong) and len(wrong) >= len(means):
            raise SettingsError(
                f"{cause} {self._weight_fix} what the loss of that batch is a mean over."
            )
        self._warn_once(f"{cause} {self._weight_fix} what the main term is a mean over.")

    def _warn_once(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            warn(message)

    def _sum_error(self) -> SettingsError:
        return SettingsError(
            "The loss is a sum over the batch, but the parts of a batch are averaged, so its "
            f"gradient would change with the worker count. {self._sum_fix}"
        )


def terms_of(loss: torch.Tensor, size: int) -> list[Term] | None:
    """The reductions in the loss of `size` samples. Call it before the backward pass."""
    try:
        return list(_terms(loss.grad_fn, size, None, ()))
    except RuntimeError:  # Activation checkpointing keeps what a node saved out of reach.
        return None


def as_numbers(terms: list[Term]) -> list[ReadTerm]:
    """Reads the divisors, which may wait for the device."""
    read = []
    for kind, divisor, factors, counts in terms:
        total = 0.0 if divisor is None else float(divisor)
        is_mean = counts is None or total in counts or any(float(f) in counts for f in factors)
        read.append(ReadTerm(kind, total, is_mean))
    return read


def _in_proportion(first: Any, second: Any) -> bool:
    # Loose enough for a total in half precision.
    return all(
        math.isclose(a * sum(second), b * sum(first), rel_tol=5e-3)
        for a, b in zip(first, second, strict=True)
    )


def _shown(values: Any) -> str:
    return " : ".join(f"{value:g}" for value in values)


def _terms(node: Any, size: int, divisor: Any, factors: tuple[Any, ...]) -> Iterator[Term]:
    """Follows the graph from the loss through sums and factors, down to each reduction."""
    name = type(node).__name__.partition("Backward")[0]
    inputs = [child for child, _ in getattr(node, "next_functions", ()) if child is not None]
    if name in ("Mul", "Div") and len(inputs) == 1:
        by_first = node.next_functions[0][0] is None
        factor = node._saved_self if by_first else node._saved_other
        if name == "Div" and not by_first and torch.as_tensor(factor).numel() == 1:
            total = factor if divisor is None else divisor * factor
            yield from _terms(inputs[0], size, total, (*factors, factor))
        elif name == "Mul":
            inverse = _as_divisor(factor, size)
            total = inverse if divisor is None else divisor
            yield from _terms(inputs[0], size, total, (*factors, inverse or 0))
    elif name in _LINEAR or (name in ("Sum", "Mean") and _is_over_scalars(node, inputs[0])):
        for child in inputs:
            yield from _terms(child, size, divisor, factors)
    elif name == "Mean":
        yield Term("mean", math.prod(node._saved_self_sym_sizes))
    elif name == "Sum":
        is_divided = type(inputs[0]).__name__.startswith("Div")
        if _is_batch(node._saved_self_sym_sizes, size) and not is_divided:
            yield Term("raw", divisor, factors, _counts(node._saved_self_sym_sizes, size))
    elif name.startswith("NllLoss") and node._saved_reduction:
        if node._saved_reduction == _MEAN:
            yield Term("targets", node._saved_total_weight.detach())
        else:
            yield Term("sum", divisor, factors, _counts(node._saved_target.shape, size))
    elif getattr(node, "_saved_reduction", None) in (_MEAN, _SUM):
        scores = node._saved_self if hasattr(node, "_saved_self") else None
        if scores is not None and node._saved_reduction == _MEAN:
            yield Term("mean", scores.numel())
        elif scores is not None and scores.grad_fn and _is_batch(scores.shape, size):
            yield Term("sum", divisor, factors, _counts(scores.shape, size))


def _counts(shape: Any, size: int) -> frozenset[int]:
    """What a sum of this shape can be a mean over: the samples, times any of its other sizes."""
    counts = {size, *shape[:1]}
    for length in shape[1:]:
        counts |= {count * length for count in counts}
    return frozenset(counts)


def _as_divisor(factor: Any, size: int) -> int | None:
    """`n` if the factor is `1 / n`, and `n` could be a count of this batch's values."""
    if isinstance(factor, torch.Tensor) and not (factor.is_cpu and factor.numel() == 1):
        return None
    inverse = 1 / abs(float(factor)) if 0 < abs(float(factor)) < math.inf else 0.5
    return round(inverse) if abs(inverse - round(inverse)) < 1e-3 and inverse >= size else None


def _is_over_scalars(node: Any, source: Any) -> bool:
    return math.prod(node._saved_self_sym_sizes) == 1 or type(source).__name__.startswith("Stack")


def _is_batch(shape: Any, size: int) -> bool:
    """Whether a tensor has a row for each sample, or is a flattened one that had."""
    return bool(shape) and (shape[0] == size or (len(shape) == 1 and shape[0] % size == 0))

"""What a loss was divided by, such as its count of real tokens, as its autograd graph shows."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

_LINEAR = ("Add", "Sub", "Rsub", "Neg", "ToCopy", "Clone", "View", "Squeeze", "Unsqueeze", "Stack")
_MEAN = 1
_SUM = 2


#: Numbers that a term was scaled by, each with its power in the term's divisor.
_Factors = tuple[tuple[Any, int], ...]


class Term(NamedTuple):
    """One of the reductions that a loss adds up."""

    #: None unless it is a class loss's mean, or a sum that was divided.
    divisor: float | None = None
    is_class_loss: bool = False


class UnreadTerm(NamedTuple):
    """A `Term` whose numbers may still be on the device."""

    factors: _Factors = ()
    is_class_loss: bool = False


def terms_of(loss: torch.Tensor) -> list[UnreadTerm]:
    """Call it before the backward pass, which frees what the graph has saved."""
    try:
        return list(_terms(loss.grad_fn, ()))
    except RuntimeError:  # Activation checkpointing keeps what a node saved out of reach.
        return []


def read(unread: list[UnreadTerm], loss: float | None) -> list[Term]:
    """This may wait for the device."""
    terms = []
    for factors, is_class_loss in unread:
        numbers = [(abs(float(factor)), power) for factor, power in factors]
        is_known = bool(numbers) and all(number or power > 0 for number, power in numbers)
        divisor = math.prod(number**power for number, power in numbers) if is_known else None
        terms.append(Term(divisor, is_class_loss))
    # A sum over no target is often divided by `count.clamp(min=1)`.
    return [Term(0.0)] if terms == [Term(1.0)] and loss == 0 else terms


def shared_divisors(ranks: Sequence[Sequence[Term]], class_losses_only: bool) -> list[float] | None:
    """What each rank's loss is a mean over, if all terms that show one agree."""
    if len({len(terms) for terms in ranks}) > 1:
        return None
    columns = []
    for terms in zip(*ranks, strict=True):
        divisors = [term.divisor for term in terms if term.divisor is not None]
        # Beside other terms, a sum with one divisor on all ranks may be a penalty on the weights.
        is_count = not class_losses_only and (len(ranks[0]) == 1 or len(set(divisors)) > 1)
        is_sound = len(divisors) == len(ranks) and all(0 <= each < math.inf for each in divisors)
        if is_sound and (is_count or all(term.is_class_loss for term in terms)):
            columns.append(divisors)
    return columns[0] if columns and all(_in_proportion(columns[0], c) for c in columns) else None


def _in_proportion(first: Sequence[float], second: Sequence[float]) -> bool:
    # Loose enough for a total in half precision.
    pairs = zip(first, second, strict=True)
    return all(math.isclose(a * sum(second), b * sum(first), rel_tol=5e-3) for a, b in pairs)


def _terms(node: Any, factors: _Factors) -> Iterator[UnreadTerm]:
    """Follows the graph from the loss through sums and factors, down to each reduction."""
    name = _name(node)
    inputs = [child for child, _ in getattr(node, "next_functions", ()) if child is not None]
    if (factor := _factor(node)) is not None:
        yield from _terms(inputs[0], (*factors, (factor, 1 if name == "Div" else -1)))
    elif name in _LINEAR or (name in ("Sum", "Mean") and _name(inputs[0]) == "Stack"):
        for child in inputs:
            yield from _terms(child, factors)
    elif name.startswith("NllLoss") and node._saved_reduction == _MEAN:
        yield UnreadTerm(((node._saved_total_weight.detach(), 1),), is_class_loss=True)
    elif name == "Sum":
        # What was divided before its sum, as in `(errors / n).sum()`, may be a mean already.
        factor = _factor(inputs[0])  # With dimensions, it is the mask of a lone sample.
        is_divided = _name(inputs[0]) == "Div" or (
            factor is not None and not getattr(factor, "ndim", 0)
        )
        yield UnreadTerm(() if is_divided else factors)
    else:
        yield UnreadTerm(factors if getattr(node, "_saved_reduction", None) == _SUM else ())


def _factor(node: Any) -> Any:
    """The one number that this node multiplies or divides by, if that is all it does."""
    name = _name(node)
    if name not in ("Mul", "Div"):
        return None
    first, *others = (child for child, _ in node.next_functions)
    if first is None:
        factor = node._saved_self if name == "Mul" else None
    else:
        factor = None if any(others) else node._saved_other
    return None if torch.is_tensor(factor) and factor.numel() != 1 else factor


def _name(node: Any) -> str:
    return type(node).__name__.partition("Backward")[0]

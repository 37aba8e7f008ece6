"""Reducing metrics over batches and ranks, and the worst values, for a diverged trial."""

import functools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tune_sgd.errors import SettingsError

#: A loss this large counts as diverged, and stands in for a diverged trial's losses.
WORST_LOSS = 1e30
REDUCTIONS = ("mean", "sum", "min", "max", "last")
_ELEMENTWISE: dict[str, np.ufunc] = {"sum": np.add, "min": np.minimum, "max": np.maximum}
_PREFIXES = ("train_", "val_")
#: The last two are for frameworks that group their keys by slashes.
_SCORE_PREFIXES = (*_PREFIXES, "loss/", "metrics/")
_LOWER = {"loss", "error", "perplexity", "ppl", "mse", "mae", "rmse", "wer", "nll"}
_HIGHER = {"accuracy", "acc", "f1", "auc", "auroc", "precision", "recall", "iou", "bleu", "reward"}
#: Words that can turn a metric's direction round, as in "accuracy_drop".
_UNSURE = {
    *("neg", "negative", "drop", "gap", "diff", "delta"),
    *("gain", "reduction", "std", "minus", "inv", "inverse", "negated", "not", "non"),
    *("improvement", "increase", "decrease", "change", "shortfall"),
}
#: What may follow a metric in a name without changing its meaning, as in "f1_macro" or "loss/val".
_QUALIFIER = re.compile(
    r"epoch|step|val|valid|validation|eval|test|train|total|mean|avg|macro|micro|weighted|score"
    r"|rate|top\d*|at\d*|k|dataloader|idx"
)
_MAY_BE_NEGATIVE = {"reward", "log", "adjusted"}

#: In the result of a loop that has ended, if the trial's last row already says all.
NOTHING_NEW = "tune_sgd_nothing_new"
#: In the results of a trial that can be stopped, but not paused.
CANNOT_PAUSE = "tune_sgd_cannot_pause"
#: In a last result, the sweep's metrics that were never reported.
UNREPORTED = "unreported"
#: How a warning or error begins that says so while the loop still runs.
NO_METRIC = "Tune gets no result until the sweep's metric"
#: Words in the keys of metrics that describe the machine or the workers, and not the model.
_ABOUT_THE_RUN = re.compile(
    r"(time[rs]?|mem)(?![a-z])|memory|elapsed|duration|latency|throughput|speed|per_s|/s|flop|flos"
    r"|tokens_seen|rss|world|worker|device|gpu|cpu"
    r"|(^|[_/])(s|ms|secs?|seconds|eta|pid|rank|seed|it_s|v?ram|[gm]i?b)($|[_/\d])"
)


def plain(value: Any) -> Any:
    """`value` with tensors and arrays as Python numbers and lists."""
    if type(value) in (int, float):
        return value
    if hasattr(value, "full_tensor"):
        raise SettingsError(
            "A reported value is a DTensor, of which each rank holds only a part. Call its "
            "full_tensor() on every rank, and report that."
        )
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return value


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def checked_metrics(metrics: Any, hook: str) -> Mapping[str, Any]:
    if metrics is None:
        return {}
    if not isinstance(metrics, Mapping) or not all(isinstance(key, str) for key in metrics):
        raise SettingsError(
            f"{hook} returned a {type(metrics).__name__}. Expected a dict of metrics by name, "
            "such as {'loss': loss}."
        )
    return metrics


def prefixed(metrics: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    named = {key if key.startswith(prefix) else prefix + key: v for key, v in metrics.items()}
    if len(named) < len(metrics):
        twice = next(key for key in metrics if prefix + key in metrics)
        raise SettingsError(
            f"The metrics {twice!r} and {prefix + twice!r} would both be reported as "
            f"{prefix + twice!r}. Rename one of them."
        )
    return named


def declared(table: Mapping[str, Any], key: str, default: Any = None) -> Any:
    """A metric's entry in an operator's table, which may name it with or without its prefix."""
    if key in table:
        return table[key]
    for prefix in _PREFIXES:
        if key.startswith(prefix):
            return table.get(key.removeprefix(prefix), default)
    return default


@dataclass
class Total:
    """One metric's running total on one rank."""

    reduction: str = "mean"
    #: For a mean, the weighted sum.
    value: Any = None
    weight: float = 0.0
    #: The batch that added to it last, which decides "last" between ranks.
    batch: int = -1
    key: Any = None

    def add(self, value: Any, weight: float, batch: int) -> None:
        if not is_number(value) and self.reduction not in ("last", "other"):
            numbers = _as_numbers(
                value, with_flags=self.reduction != "mean" or isinstance(value, list)
            )
            self.reduction, value = (
                ("other", value) if numbers is None else (self.reduction, numbers)
            )
        if self.reduction == "mean":
            # Not value * 0: a mean over no tokens is NaN.
            value = value * weight if weight else np.zeros(np.shape(value))
        self._fold(value, weight, batch)

    def merge(self, higher_rank: "Total") -> None:
        if "other" in (self.reduction, higher_rank.reduction):
            if self.reduction != "other":
                self.reduction = "other"
                self.value = higher_rank.value
        elif self.reduction != "last" or higher_rank.batch > self.batch:
            self._fold(higher_rank.value, higher_rank.weight, higher_rank.batch)

    def result(self) -> Any:
        if self.reduction == "mean":
            return plain(self.value / self.weight) if self.weight else math.nan
        return plain(self.value)

    def _fold(self, value: Any, weight: float, batch: int) -> None:
        if self.batch < 0 or self.reduction in ("last", "other"):
            self.value = value
        elif type(value) is not float and np.shape(value) != np.shape(self.value):
            raise _ragged(self.key, np.shape(self.value), np.shape(value))
        elif self.reduction == "mean":
            self.value = self.value + value
        else:
            self.value = _ELEMENTWISE[self.reduction](self.value, value)
        self.weight += weight
        self.batch = max(self.batch, batch)


def merge_totals(ranks: Iterable[Mapping[str, Total]]) -> dict[str, Any]:
    """Each metric, reduced over the ranks that have it."""
    merged: dict[str, Total] = {}
    for totals in ranks:
        for key, total in totals.items():
            if key in merged:
                merged[key].merge(total)
            else:
                merged[key] = Total(**vars(total))
    return _nested({key: total.result() for key, total in merged.items()})


def flat_items(metrics: Mapping[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[Any, Any]]:
    """The metrics. Each one inside a dict, such as a class's score, is under a tuple of keys."""
    for key, value in metrics.items():
        if isinstance(value, dict) and value:
            yield from flat_items(value, (*path, key))
        else:
            yield (*path, key) if path else key, value


def by_tune_name(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Tune names a value inside a dict by its keys, joined by slashes."""
    return {
        "/".join(map(str, key)) if isinstance(key, tuple) else key: value
        for key, value in flat_items(metrics)
    }


def _nested(metrics: Mapping[Any, Any]) -> dict[str, Any]:
    """Undoes `flat_items`."""
    nested: dict[str, Any] = {}
    for key, value in metrics.items():
        *groups, name = key if isinstance(key, tuple) else (key,)
        functools.reduce(lambda outer, key: outer.setdefault(key, {}), groups, nested)[name] = value
    return nested


def _as_numbers(value: Any, with_flags: bool) -> np.ndarray | None:
    try:
        array = np.array(value)
    except ValueError:  # Lists of different lengths.
        return None
    if array.dtype == bool and with_flags:
        return array.astype(int)
    return array if array.dtype.kind in "iuf" else None


def _ragged(key: Any, *shapes: Any) -> SettingsError:
    return SettingsError(
        f"The metric {key!r} has the shapes {shapes[0]} and {shapes[1]}, so it cannot be reduced "
        "over batches and ranks. If it has a row for each sample, reduce or gather it yourself. "
        f"To keep one batch's value, set the operator's reductions={{{key!r}: 'last'}}."
    )


def merge_loop_results(ranks: Sequence[tuple[Mapping[str, Any], int]]) -> dict[str, Any]:
    """What the ranks' loops returned, averaged by the samples that each rank saw."""
    merged = {}
    flat = [(dict(flat_items(metrics)), samples) for metrics, samples in ranks]
    for key in dict.fromkeys(key for metrics, _ in flat for key in metrics):
        reports = [(metrics[key], samples) for metrics, samples in flat if key in metrics]
        counted = [report for report in reports if report[1]] or [(v, 1) for v, _ in reports]
        others = [v for v, _ in reports if _as_numbers(v, isinstance(v, list)) is None]
        if others:
            merged[key] = others[0]
        elif all(value == counted[0][0] for value, _ in counted):
            # Already global: averaging would only round it, and turn a count into a float.
            merged[key] = counted[0][0]
        else:
            total = Total(key=key)
            for value, samples in counted:
                total.add(value, samples, 0)
            merged[key] = total.result()
    return _nested(merged)


def loss_diverged(loss: Any) -> bool:
    return is_number(loss) and not abs(loss) < WORST_LOSS


def score_of(result: Mapping[str, Any], metric: str) -> float | None:
    """The metric's value, unless it is not finite or the result is a diverged trial's."""
    value: Any = result.get(metric)
    is_valid = is_number(value) and math.isfinite(value) and not result.get("diverged")
    return float(value) if is_valid else None


def is_score(key: str) -> bool:
    """Whether a diverged trial's result holds a sentinel value under this key."""
    counts = ("train_samples", "train_batches", "val_samples")
    return key not in counts and (key.startswith(_SCORE_PREFIXES) or mode_by_name(key) is not None)


def is_stand_in(key: str, value: Any) -> bool:
    """Whether this part of a diverged trial's result is a worst value, and was not measured."""
    # The sweep's metric may have any name. A rate, even of 1e30, is the optimizer's own.
    is_worst = is_number(value) and abs(value) == WORST_LOSS and not re.fullmatch(r"lr(_\d+)?", key)
    return is_worst or is_score(key)


@functools.lru_cache(1024)
def mode_by_name(key: str) -> str | None:
    """Whether a metric's best is its "min" or its "max", going by the words in its name."""
    words = set(_words(key))
    if bool(words & _LOWER) == bool(words & _HIGHER) or words & _UNSURE:
        return None
    return "min" if words & _LOWER else "max"


def implied_mode(key: str) -> str | None:
    """A mode that is sure enough to rank trials by: the name must end in a known metric."""
    words = [word for word in _words(key) if not _QUALIFIER.fullmatch(word)]
    return mode_by_name(key) if words and words[-1] in _LOWER | _HIGHER else None


def worst_value(key: str, mode: str | None = None) -> float:
    """What a diverged trial reports. It is finite if it can be: Tune's schedulers pass over NaN.

    `mode` is the metric's, if that was declared. Otherwise the name has to tell.
    """
    mode = mode or mode_by_name(key)
    if mode != "max":
        return WORST_LOSS if mode else math.nan
    is_never_negative = mode_by_name(key) == "max" and _MAY_BE_NEGATIVE.isdisjoint(_words(key))
    return 0.0 if is_never_negative else -WORST_LOSS


def _words(key: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])\d*|[A-Z]?[a-z]+\d*", key)]


def is_about_the_run(key: str) -> bool:
    """Whether such a metric may differ between ranks, and between runs that learn the same."""
    return bool(_ABOUT_THE_RUN.search(key.lower()))

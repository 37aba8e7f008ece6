"""Reducing what the function reports over the ranks, and merging it into the next result."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from tune_sgd.errors import SettingsError, warn
from tune_sgd.training.lockstep import Lockstep
from tune_sgd.training.results import RESERVED
from tune_sgd.training.user_code import mistake, user_line
from tune_sgd.utils.metrics import by_tune_name, is_about_the_run, merge_loop_results, plain

#: The training batches and samples that a rank has taken.
_Taken = tuple[int, int]


@dataclass
class Counts:
    """The samples that this rank has taken, which weigh its metrics."""

    trained: _Taken = (0, 0)
    #: For each key, `trained` at its last two reports.
    marks: dict[str, tuple[_Taken, _Taken]] = field(default_factory=dict)
    #: By evaluation loader, since the last training batch.
    evaluated: dict[int, int] = field(default_factory=dict)
    #: What `loss_weight` was given in those evaluation loops, if it was called there.
    declared: float | None = None
    #: Whether a report has used `evaluated`, so that the next pass starts a new count.
    is_reported: bool = False

    def add_training(self, samples: int) -> None:
        self.trained = self.trained[0] + 1, self.trained[1] + samples
        self.evaluated = {}
        self.declared = None

    @property
    def evaluation_weight(self) -> float:
        return sum(self.evaluated.values()) if self.declared is None else self.declared

    def begin_evaluation(self, loader: int) -> None:
        if self.is_reported:
            self.evaluated = {}
            self.declared = None
            self.is_reported = False
        self.evaluated[loader] = 0

    def trained_for(self, key: str) -> int:
        """The training samples since `key` was last asked for."""
        start, end = self.marks.get(key, ((0, 0), (0, 0)))
        if end != self.trained:
            start = end
            end = self.trained
            self.marks[key] = start, end
        return end[1] - start[1]


class Reports:
    """The calls of `trial.report`."""

    def __init__(self, comm: Lockstep) -> None:
        self.counts = Counts()
        #: The reports since the last result, merged.
        self.pending: dict[str, Any] = {}
        #: Whether validation is split only because the function names a collective somewhere.
        self.doubts_split = False
        self._comm = comm
        #: This rank's own values in the latest report, each with its weight.
        self._latest: list[tuple[Any, float]] = []
        self._warned: set[str] = set()

    def add(self, metrics: Mapping[Any, Any], loss_is_weighted: bool) -> dict[str, Any]:
        """Collective. Returns the metrics, reduced."""
        values = _checked(metrics)
        counts = self.counts
        evaluated = counts.evaluation_weight
        own = {
            key: (value, counts.trained_for(key) if key.startswith("train") else evaluated)
            for key, value in values.items()
        }
        gathered = self._comm.at("report()").gather((own, [*counts.evaluated.values()]))
        ranks, loaders = zip(*gathered, strict=True)
        if any(rank.keys() != own.keys() for rank in ranks):
            raise mistake(
                f"The ranks reported different keys: {[sorted(rank) for rank in ranks]}. Report "
                "the same ones on every rank."
            )
        self._check_loaders(loaders)
        if loss_is_weighted and counts.declared is None and all(map(sum, loaders)):
            self._warn_once(
                " weights",
                "The training loss is a mean over tokens or class weights, but this evaluation is "
                "averaged over the ranks by their samples. In the evaluation loop, tell "
                "trial.loss_weight(n) what each batch counts for, even if that is its length.",
            )
        if self.doubts_split and all(map(sum, loaders)):
            self._check_joined(ranks)
        if loss_is_weighted:
            self._check_training_losses(ranks)
        reduced = {key: self._reduced(key, [rank[key] for rank in ranks]) for key in own}
        self._latest = [*own.values()]
        counts.is_reported = True
        # A copy, since the caller may change what it is given.
        self.pending.update(plain(reduced))
        return reduced

    def reduce(self, metric: Any) -> Any:
        """Collective. A plateau scheduler's argument, as a report of it gives or would give it."""
        value = float(plain(metric))
        counts = self.counts
        trained = counts.trained_for(" scheduler")
        reported = [weight for other, weight in self._latest if other == value]
        own = value, reported[0] if reported else counts.evaluation_weight or trained
        return self._reduced("metric", self._comm.at("scheduler.step()").gather(own))

    def take(self) -> dict[str, Any]:
        """Returns the pending reports, and forgets them."""
        pending = self.pending
        self.pending = {}
        return pending

    def has(self, keys: Collection[str]) -> bool:
        """Whether something is pending that has these keys."""
        return bool(self.pending) and by_tune_name(self.pending).keys() >= set(keys)

    def _reduced(self, key: str, ranks: list[Any]) -> Any:
        """`ranks` has each one's value and weight."""
        values = [value for value, _ in ranks]
        is_count = all(type(value) is int for value in values) and len(set(values)) > 1
        if is_count and not is_about_the_run(key):
            raise mistake(
                f"{key!r} is a count of each rank's own ({values}), which the ranks' mean would "
                "understate. Report a mean, or add up trial.gather(torch.tensor(count)). If that "
                "mean is what you want, report a float."
            )
        try:
            return merge_loop_results([({key: value}, weight) for value, weight in ranks])[key]
        except SettingsError:
            raise mistake(
                f"{key!r} has another shape on each rank, so it cannot be averaged. If it has a "
                "row for each sample, join the ranks' rows with trial.gather."
            ) from None

    def _check_joined(self, ranks: tuple[dict[str, Any], ...]) -> None:
        for key in (key for key in ranks[0] if not key.startswith("train")):
            if len({repr(rank[key][0]) for rank in ranks}) > 1:
                self._warn_once(
                    " split",
                    "Validation is split, because the function adds up the ranks' "
                    f"numbers itself. But {key!r} is not joined, so it is averaged, which is "
                    "right for a mean only. Set shard_validation to True or False.",
                )

    def _check_training_losses(self, ranks: tuple[dict[str, Any], ...]) -> None:
        for key in (key for key in ranks[0] if key.startswith("train") and "loss" in key):
            if len({repr(rank[key][0]) for rank in ranks}) > 1:
                self._warn_once(
                    key,
                    f"{key!r} is averaged over the ranks by their samples, but the loss is a mean "
                    "over tokens or class weights. Log the very tensor whose backward() you call: "
                    "it then holds the loss of the whole batch.",
                )

    def _check_loaders(self, ranks: tuple[list[int], ...]) -> None:
        first = ranks[0]
        if any(
            a * sum(other) != b * sum(first)
            for other in ranks
            for a, b in zip(first, other, strict=False)
        ):
            self._warn_once(
                " loaders",
                "This report follows several evaluation loaders, which the ranks share in "
                "different proportions, so its means are slightly off. Report after each loader.",
            )

    def _warn_once(self, key: str, message: str) -> None:
        if key not in self._warned and not self._comm.rank:
            self._warned.add(key)
            warn(f"At {user_line()}: {message}")


def _checked(metrics: Mapping[Any, Any]) -> dict[str, Any]:
    values: dict[str, Any] = plain(metrics)
    for key, value in values.items():
        if not isinstance(key, str) or key in RESERVED:
            fix = "To end the trial, leave the loop." if key == "done" else "Give it another name."
            raise mistake(f"A metric cannot be named {key!r}. {fix}")
        if not _is_plain(value):
            fix = "Leave it out: checkpoints are saved for you." if key == "checkpoint" else ""
            raise mistake(
                f"{key!r} is a {type(value).__name__}, which cannot be reported. "
                + (fix or "Give numbers, tensors or strings, alone or in lists and dicts.")
            )
    return values


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, int | float | str)

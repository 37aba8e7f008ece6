"""Running the comparisons that a trial needs."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from tune_sgd.checks import files, keys, pause, workers
from tune_sgd.checks.findings import Comparison, Finding
from tune_sgd.checks.rehearser import FailedError, Rehearser, Step
from tune_sgd.checks.search import Search
from tune_sgd.pool.pool import Pool
from tune_sgd.pool.session import Session

ALL: tuple[Comparison, ...] = ("workers", "pause", "keys", "files")


def run_check(
    session: Session[Any],
    wanted: Collection[Comparison],
    search: Search,
    config: Mapping[str, Any],
    step: Step | None = None,
    retries: int | None = None,
) -> list[Finding]:
    """`config` is the trial's own. With a `step` in place of the trial's, metrics do not count.

    Raises:
        FailedError: The code raised in its first rehearsal.
    """
    spec = session.spec
    group = type(spec.settings)
    searched = search.keys_to_read(group)
    size = max(session.pool.size, session.pool.settings.num_workers)

    def why_not(name: Comparison) -> str | None:
        if name in spec.settings.unchecked:
            return "This kind of trial does not have it."
        if name == "workers" and not workers.is_needed(spec, size):
            return "The trial has one worker."
        if name == "keys" and not searched:
            return "No hyperparameter is searched."
        return "There is one trial." if name == "files" and not search.has_several_trials else None

    causes = {name: why_not(name) for name in ALL if name in wanted}
    due = [name for name, cause in causes.items() if cause is None]
    findings = {name: Finding(name, "skipped", str(cause)) for name, cause in causes.items()}

    def rehearse(pool: Pool) -> FailedError | None:
        is_compared = "workers" in due or "pause" in due
        iterate = step or (lambda runner: runner.iterate())
        with Rehearser(pool, spec, iterate, is_compared, 1 + ("pause" in due)) as rehearser:
            try:
                rehearser.plain()
            except FailedError as failure:
                return failure  # Raised here, it would end the session.
            comparisons: dict[Comparison, Callable[[], Finding]] = {
                "workers": lambda: workers.compare(rehearser, with_metrics=step is None),
                "pause": lambda: pause.compare(rehearser),
                "keys": lambda: keys.compare(rehearser, searched, set(search.mentions)),
                "files": lambda: files.compare(
                    rehearser, search.other_config(config, group), search.names()
                ),
            }
            for name in due:
                try:
                    findings[name] = comparisons[name]()
                except FailedError as failure:
                    findings[name] = missed(name, failure)
        return None

    if due and (failure := session.lend_pool(rehearse, retries)):
        raise failure
    return list(findings.values())


def missed(name: Comparison, failure: FailedError) -> Finding:
    return Finding(name, "skipped", f"Its rehearsal raised an error: {failure}", is_missed=True)

"""`TrialCheck`: the check as a trial runs it, once for all trials of its experiment."""

import itertools
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from tune_sgd.checks import workers
from tune_sgd.checks.findings import Comparison, Finding, refuse
from tune_sgd.checks.rehearser import FailedError
from tune_sgd.checks.running import missed, run_check
from tune_sgd.checks.search import Search, plain_value
from tune_sgd.errors import warn
from tune_sgd.patches import shared_values
from tune_sgd.patches.tune.searches import Searched
from tune_sgd.pool.pool import may_grow
from tune_sgd.pool.session import Session
from tune_sgd.training.mentions import mentions_in

#: The trial that is checking shows this often that it lives. After so long without, another begins.
_BEAT_S = 0.5
_SILENCE_S = 10.0
_POLL_S = 0.02
#: A rehearsal that raises may be due to its config, so this many trials try theirs.
_MOST_FAILURES = 3
_FAILED = "failed"


class TrialCheck:
    """`key` names the experiment's `Search` among the cluster's shared values."""

    def __init__(self, session: Session[Any], key: str | None, config: Mapping[str, Any]) -> None:
        self._session = session
        self._key = key if session.spec.settings.check else None
        self._config = config
        self._findings: dict[Comparison, Finding] = {}
        self._has_begun = False
        self._missed: list[Finding] = []

    def before_training(self) -> None:
        """Raises if the sweep must not start. Calls after the first do nothing."""
        search = self._search()
        if search is None or search.is_resumed:
            return
        if not self._has_begun:
            self._has_begun = True
            wanted: list[Comparison] = ["keys", "files"]
            if workers.is_needed(self._session.spec, self._session.pool.settings.num_workers):
                wanted.append("workers")
            if search.pauses or search.pauses_if_exact or self.restores_unasked:
                wanted.append("pause")
            self._find(search, wanted)
        refuse(f for f in self._findings.values() if f.comparison != "pause" or search.pauses)

    def before_growing(self) -> None:
        """Raises if more workers would change the trial's results."""
        if (search := self._search()) is not None and "workers" not in self._findings:
            self._find(search, ["workers"])
            refuse([self._findings.pop("workers")])

    @property
    def restores_unasked(self) -> bool:
        """Whether the trial may go on from a snapshot of its own, between two of Tune's calls."""
        return bool(self._session.spec.pool.max_retries) or may_grow(self._session.spec)

    def inexact_pause(self) -> str | None:
        """How a trial that goes on from a checkpoint differs from an unbroken one, if it does."""
        search = self._search()
        if search is None or (search.is_resumed and search.pauses):
            return None
        if "pause" not in self._findings:
            self._find(search, ["pause"])
        finding = self._findings["pause"]
        return finding.detail if finding.outcome == "differs" else None

    def forbids_pause(self) -> bool:
        """Whether to tell a scheduler that asks not to pause this trial."""
        search = self._search()
        fault = self.inexact_pause() if search and search.pauses_if_exact else None
        if fault:
            warn(f"These trials are stopped but never paused, which searches less well. {fault}")
        return bool(fault)

    def after_training(self) -> None:
        """Code that runs, though its rehearsal did not, is unchecked. The user must know."""
        if self._missed:
            names = ", ".join(finding.comparison for finding in self._missed)
            warn(f"The check could not compare: {names}. {self._missed[0].detail}")
            self._missed = []

    def _search(self) -> Search | None:
        if self._key is not None and not hasattr(self, "_known"):
            self._known: Search | None = shared_values.get(self._key)
        return None if self._key is None else self._known

    def _find(self, search: Search, wanted: list[Comparison]) -> None:
        def check() -> list[Finding]:
            findings = run_check(self._session, wanted, search, self._config)
            self._missed += [finding for finding in findings if finding.is_missed]
            return findings

        try:
            findings = _once(f"{self._key}/{'+'.join(wanted)}", check)
        except FailedError as failure:
            findings = [missed(name, failure) for name in wanted]
            self._missed += findings
        findings = findings or [Finding(name, "skipped", "") for name in wanted]
        self._findings |= {finding.comparison: finding for finding in findings}


def search_of(searched: Searched, readers: list[Any]) -> Search:
    """`readers` is further code that may read the config."""
    # Any scheduler may pause, but a trial that is paused by surprise can still be replayed.
    names_pause = mentions_in([type(searched.scheduler)]) & {".PAUSE", "PAUSE", ".pause_trial"}
    return Search(
        {path: list(map(plain_value, values)) for path, values in searched.values.items()},
        frozenset(word.lstrip(".") for word in mentions_in([*searched.readers, *readers])),
        has_several_trials=searched.trials > 1,
        pauses=searched.has_pausing_scheduler or searched.restores or bool(names_pause),
        pauses_if_exact=hasattr(searched.scheduler, "pauses_if_exact"),
        is_resumed=searched.is_resumed,
    )


def _once(key: str, check: Callable[[], list[Finding]]) -> list[Finding]:
    """The findings of the first trial that calls it. The others wait for them."""
    failures = 0
    for turn in itertools.count():
        own = f"{key}/{turn}"
        if shared_values.put(f"{own}/beat", 0, overwrite=False):
            return _shared(own, check)
        outcome = _awaited(own)
        if isinstance(outcome, list):
            return outcome
        failures += outcome == _FAILED
        if failures == _MOST_FAILURES:
            break
    return []


def _shared(key: str, check: Callable[[], list[Finding]]) -> list[Finding]:
    is_over = threading.Event()

    def beat() -> None:
        for count in itertools.count(1):
            if is_over.wait(_BEAT_S):
                return
            shared_values.put(f"{key}/beat", count)

    threading.Thread(target=beat, daemon=True).start()
    outcome: object = _FAILED
    try:
        findings = check()
        outcome = findings
        return findings
    finally:
        is_over.set()
        shared_values.put(key, outcome)


def _awaited(key: str) -> object:
    """The outcome of another trial's check, or None if that trial has died."""
    last_beat = None
    deadline = 0.0
    while (outcome := shared_values.get(key)) is None:
        if (beat := shared_values.get(f"{key}/beat")) != last_beat:
            last_beat = beat
            deadline = time.monotonic() + _SILENCE_S
        elif time.monotonic() > deadline:
            shared_values.put(key, "died", overwrite=False)
        time.sleep(_POLL_S)
    return outcome

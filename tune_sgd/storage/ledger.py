"""The ledger that `sweep` keeps in its folder: its trials, their checkpoints, and how each ended.

Tune's own snapshot lags by many seconds, so a killed sweep could not go on from that exactly.
docs/sweep.rst has the format.
"""

import json
from dataclasses import dataclass, field
from typing import Any, Literal

from tune_sgd.errors import TuneSGDError

FILE = "tune_sgd_sweep.jsonl"
FORMAT_VERSION = 2
Event = dict[str, Any]
#: At `max_iterations`, with the budget, by the scheduler, by the trial itself, or by an error.
End = Literal["limit", "paused", "stopped", "done", "failed"]
#: After these, a later call may go on with the trial.
OPEN_ENDS = (None, "limit", "paused")


@dataclass
class TrialRecord:
    """What the ledger's events say of one trial."""

    #: Also the name of its folder.
    id: str
    #: As the history holds a config, and pickled, in base64.
    config: Any
    pickled: str
    #: The folder of its last checkpoint, and the numbers of that checkpoint's result.
    checkpoint: str | None = None
    result: dict[str, Any] = field(default_factory=dict)
    end: End | None = None
    error: str | None = None
    #: Whether the user gave its config, by a command or as an initial one.
    is_added: bool = False
    is_initial: bool = False
    has_ever_ended: bool = False

    @property
    def informs_searcher(self) -> bool:
        """A searcher hears only of the trials that it suggested, and only up to their first end."""
        return not (self.is_added or self.has_ever_ended)

    @property
    def iteration(self) -> int:
        return int(self.result.get("training_iteration", 0))

    @property
    def status(self) -> str:
        """The trial's status, as Tune would name it."""
        if self.end is None:
            return "RUNNING" if self.checkpoint else "PENDING"
        return {"failed": "ERROR", "paused": "PAUSED"}.get(self.end, "TERMINATED")


class Ledger:
    """A sweep's state, found by replaying the events in a ledger file's `content`."""

    def __init__(self, content: bytes = b"") -> None:
        #: What the sweep was called with.
        self.about: dict[str, Any] = {}
        #: How many of the best checkpoints it keeps. "auto" if the ledger does not say.
        self.keep: int | Literal["auto"] | None = "auto"
        self.trials: dict[str, TrialRecord] = {}
        self.events: list[Event] = []
        #: How many of the trials came from the search.
        self.drawn = 0
        #: The largest `num_samples` at which the search has had no further config.
        self.exhausted_at = 0
        #: The numbers of the lines that cannot be read.
        self.damaged: list[int] = []
        for number, line in enumerate(content.splitlines(keepends=True), 1):
            try:
                if text := line.decode("utf-8-sig").strip():
                    self.apply(json.loads(text))
            except (ValueError, KeyError, TypeError):
                # A last line that a kill cut short has no line end, and is no damage.
                if line.endswith((b"\n", b"\r")):
                    self.damaged.append(number)

    @property
    def has_results(self) -> bool:
        return any(trial.checkpoint for trial in self.trials.values())

    def apply(self, event: Event) -> None:
        kind = event["event"]
        if kind == "sweep":
            if event["format"] > FORMAT_VERSION:
                raise TuneSGDError(
                    f"{FILE} has format {event['format']}, newer than the format {FORMAT_VERSION} "
                    "that this version reads. Upgrade tune_sgd."
                )
            self.about = event["about"]
            self.keep = event.get("keep", self.keep)
        elif kind == "exhausted":
            self.exhausted_at = event["num_samples"]
        elif kind == "trial":
            trial = TrialRecord(event["id"], event["config"], event["pickled"])
            trial.is_added = "added" in event
            trial.is_initial = "initial" in event
            self.trials[trial.id] = trial
            self.drawn += not trial.is_added
        else:
            trial = self.trials[event["id"]]
            if kind == "saved":
                trial.checkpoint = event["checkpoint"]
                trial.result = event["result"]
                trial.config = event.get("config", trial.config)
                trial.pickled = event.get("pickled", trial.pickled)
            trial.end = event["end"]
            trial.error = event.get("error")
            trial.has_ever_ended |= trial.end is not None
        self.events.append(event)

"""The ledger that `sweep` keeps in its folder: its trials, their checkpoints, and how each ended.

Tune's own snapshot lags by many seconds, so a killed sweep could not go on from that exactly.
docs/sweep.rst has the format.
"""

import json
from dataclasses import dataclass, field
from typing import Any, Literal

from tune_sgd.errors import TuneSGDError

FILE = "tune_sgd_sweep.jsonl"
FORMAT_VERSION = 1
Event = dict[str, Any]
#: At `max_iterations`, by the scheduler, by the trial itself, or by an error.
End = Literal["limit", "stopped", "done", "failed"]


@dataclass
class TrialRecord:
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
    #: Whether it has ever ended, which a searcher hears of only once.
    has_ended: bool = False

    @property
    def iteration(self) -> int:
        return int(self.result.get("training_iteration", 0))

    @property
    def status(self) -> str:
        """In Tune's words."""
        if self.end is None:
            return "RUNNING" if self.checkpoint else "PENDING"
        return "ERROR" if self.end == "failed" else "TERMINATED"


class Ledger:
    def __init__(self, content: bytes = b"") -> None:
        #: What the sweep was called with.
        self.about: dict[str, Any] = {}
        #: How many of the best checkpoints it keeps. "auto" if the ledger does not say.
        self.keep: int | Literal["auto"] | None = "auto"
        self.trials: dict[str, TrialRecord] = {}
        self.events: list[Event] = []
        #: The largest `num_samples` at which the search has had no further config.
        self.exhausted_at = 0
        #: The numbers of the lines that cannot be read.
        self.damaged: list[int] = []
        #: The bytes up to a last line that a kill cut short.
        self.length = len(content)
        lines = content.splitlines(keepends=True)
        for number, line in enumerate(lines, 1):
            try:
                if text := line.decode("utf-8-sig").strip():
                    self.apply(json.loads(text))
            except (ValueError, KeyError, TypeError):
                if number == len(lines) and not line.endswith(b"\n"):
                    self.length -= len(line)
                else:
                    self.damaged.append(number)

    @property
    def has_results(self) -> bool:
        return any(trial.checkpoint for trial in self.trials.values())

    def apply(self, event: Event) -> None:
        if (kind := event["event"]) == "sweep":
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
            self.trials[event["id"]] = TrialRecord(event["id"], event["config"], event["pickled"])
        else:
            trial = self.trials[event["id"]]
            if kind == "saved":
                trial.checkpoint, trial.result = event["checkpoint"], event["result"]
                trial.config = event.get("config", trial.config)
                trial.pickled = event.get("pickled", trial.pickled)
            trial.end, trial.error = event["end"], event.get("error")
            trial.has_ended |= trial.end is not None
        self.events.append(event)

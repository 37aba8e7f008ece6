"""The ledger that `sweep` keeps in its folder: its trials, their checkpoints, and how each ended.

Tune's own snapshot lags by many seconds, so a killed sweep could not go on from that exactly.
docs/formats.rst has the format.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from tune_sgd.errors import OUT_OF_MEMORY, SettingsError, TuneSGDError

FILE = "tune_sgd_sweep.jsonl"
FORMAT_VERSION = 2
Event = dict[str, Any]
#: At `max_iterations`, with the budget, by the scheduler, by the trial itself, or by an error.
End = Literal["limit", "paused", "stopped", "done", "failed"]
#: After these, a later call may go on with the trial.
OPEN_ENDS = (None, "limit", "paused")
#: The copy of another trial's checkpoint, with which a trial begins that starts from that one.
INHERITED = "checkpoint_000000"
_OUTCOMES = {
    "limit": "finished",
    "done": "finished",
    "paused": "paused at the budget's end",
    "stopped": "stopped early",
    "failed": "failed",
}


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
    #: The name of the command that added it.
    command: str | None = None
    #: The iterations that it has taken over from another trial.
    inherited: int = 0
    is_told_to_stop: bool = False
    has_ever_ended: bool = False
    is_of_earlier_space: bool = False

    @property
    def informs_searcher(self) -> bool:
        """A searcher hears only of the trials that it suggested, and only up to their first end."""
        return not (self.is_added or self.has_ever_ended or self.is_of_earlier_space)

    @property
    def ran_out_of_memory(self) -> bool:
        return OUT_OF_MEMORY in (self.error or "")

    @property
    def outcome(self) -> str | None:
        """Why it has ended, in words for the user."""
        if self.end is None:
            return None
        if self.ran_out_of_memory:
            return "out of memory"
        if self.result.get("diverged"):
            return "diverged"
        is_by_command = self.end == "stopped" and self.is_told_to_stop
        return "stopped by you" if is_by_command else _OUTCOMES[self.end]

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
        self.format = FORMAT_VERSION
        #: Tells this sweep from another with the same seed. Format 1 has none.
        self.id = ""
        #: The last call's `budget` and count of `trials`.
        self.limits: dict[str, int | None] = {}
        #: The names of the commands that have taken effect.
        self.commands: set[str] = set()
        #: How many of the best checkpoints it keeps. "auto" if the ledger does not say.
        self.keep: int | Literal["auto"] | None = "auto"
        self.trials: dict[str, TrialRecord] = {}
        self.events: list[Event] = []
        #: How many of the trials came from the search.
        self.drawn = 0
        #: How many of those came before the space was last changed.
        self.drawn_earlier = 0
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
            if event.get("is_new_space"):
                self._leave_space()
            self.about = event["about"]
            self.format = event["format"]
            self.id = event.get("sweep_id", "")
            self.keep = event.get("keep", self.keep)
        elif kind == "limits":
            self.limits = event["limits"]
        elif kind == "stop":
            if event["trial"] is not None:
                self.trials[event["trial"]].is_told_to_stop = True
        elif kind == "exhausted":
            self.exhausted_at = event["num_samples"]
        elif kind == "trial":
            trial = TrialRecord(event["id"], event["config"], event["pickled"])
            trial.is_added = "added" in event
            trial.is_initial = "initial" in event
            trial.command = event.get("command")
            trial.checkpoint = event.get("checkpoint")
            trial.result = event.get("result", {})
            trial.inherited = trial.iteration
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
        if event.get("command"):
            self.commands.add(event["command"])
        self.events.append(event)

    def _leave_space(self) -> None:
        self.drawn_earlier = self.drawn
        self.exhausted_at = 0
        for trial in self.trials.values():
            trial.is_of_earlier_space = True


def read_ledger(folder: Path) -> Ledger:
    """For a process that only watches the sweep, or gives it commands."""
    if not (folder / FILE).is_file():
        fix = "Give the `path` of sweep or `tune-sgd run`. One that is starting needs a moment."
        if inside := sorted(folder.glob(f"*/{FILE}")):
            fix = f"Did you mean {inside[0].parent}?"
        raise SettingsError(f"{folder} holds no sweep that can be steered. {fix}")
    return Ledger((folder / FILE).read_bytes())

"""Which of a folder's trials go on, and what the scheduler knows of the earlier ones."""

import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ray.tune.schedulers import ASHAScheduler, MedianStoppingRule, TrialScheduler

from tune_sgd.errors import warn
from tune_sgd.storage.ledger import OPEN_ENDS, End, Event, Ledger, TrialRecord
from tune_sgd.sweeps.arguments import Plan


class _EarlierTrial(NamedTuple):
    trial_id: str


#: All that these schedulers ask of Tune.
_NO_CONTROLLER = types.SimpleNamespace(get_live_trials=set)


def reopened(ledger: Ledger, folder: Path, plan: Plan) -> Iterator[tuple[TrialRecord, End | None]]:
    """Each trial that could go on, oldest first, with None if it does and else with its new end."""
    decisions = dict(_replay(ledger.events, plan.scheduler))
    open_ends = (*OPEN_ENDS, "failed") if plan.force_resume or plan.retries_failed else OPEN_ENDS
    for trial in ledger.trials.values():
        if trial.is_told_to_stop and trial.end in OPEN_ENDS:
            yield trial, "stopped"
        elif plan.is_at_limit(trial.iteration, trial.inherited) or trial.end not in open_ends:
            continue
        elif trial.checkpoint and not (folder / trial.id / trial.checkpoint).is_dir():
            warn(f"Trial {trial.id} cannot go on, because its {trial.checkpoint} was deleted.")
        elif trial.end == "limit" and decisions.get(trial.id) == TrialScheduler.STOP:
            # The scheduler was not asked at the limit.
            yield trial, "stopped"
        else:
            yield trial, None


def _replay(events: list[Event], scheduler: TrialScheduler | None) -> Iterator[tuple[str, str]]:
    """Shows a scheduler that only stops trials all earlier results. Yields each decision."""
    if not isinstance(scheduler, ASHAScheduler | MedianStoppingRule):
        return
    controller: Any = _NO_CONTROLLER
    for event in events:
        trial: Any = _EarlierTrial(event.get("id", ""))
        if event["event"] == "trial":
            scheduler.on_trial_add(controller, trial)
        elif event["event"] == "saved" and event["is_new"]:
            yield trial.trial_id, scheduler.on_trial_result(controller, trial, event["result"])

"""Which of a folder's trials go on, and what the scheduler knows of the earlier ones."""

import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from ray.tune.schedulers import ASHAScheduler, MedianStoppingRule, TrialScheduler

from tune_sgd.errors import warn
from tune_sgd.storage.ledger import Event, TrialRecord
from tune_sgd.sweeps.store import Store


class _EarlierTrial(NamedTuple):
    trial_id: str


#: All that these schedulers ask of Tune.
_NO_CONTROLLER = types.SimpleNamespace(get_live_trials=set)


def unfinished_trials(
    store: Store, scheduler: Any, max_iterations: int | None, retry: bool
) -> list[TrialRecord]:
    """Those that go on, oldest first. With `retry`, the failed ones too."""
    decisions = dict(_replay(store.ledger.events, scheduler))
    going_on = []
    for trial in store.ledger.trials.values():
        is_at_limit = max_iterations is not None and trial.iteration >= max_iterations
        if is_at_limit or trial.end not in (None, "limit", *["failed"] * retry):
            continue
        if trial.checkpoint and not (store.path / trial.id / trial.checkpoint).is_dir():
            warn(f"Trial {trial.id} cannot go on, because its {trial.checkpoint} was deleted.")
        elif trial.end == "limit" and decisions.get(trial.id) == TrialScheduler.STOP:
            # The scheduler was not asked at the limit.
            store.add("ended", id=trial.id, end="stopped")
        else:
            if trial.end is not None:
                store.add("ended", id=trial.id, end=None)
            going_on.append(trial)
    return going_on


def _replay(events: list[Event], scheduler: Any) -> Iterator[tuple[str, str]]:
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

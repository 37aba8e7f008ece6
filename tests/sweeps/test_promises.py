"""Whatever commands and kills come, no result is lost or counted twice, and each command holds.

The tests play Tune's part, for random search and for a search by budget, with trials that can pause
and with scripts, which cannot.
"""

import collections
import tempfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st
from ray import tune

from tests.sweeps.studies import TRAINABLE, iterate
from tune_sgd import AdaptiveScheduler
from tune_sgd.storage import commands
from tune_sgd.storage.store import Store
from tune_sgd.sweeps.adaptive_study import AdaptiveStudy
from tune_sgd.sweeps.arguments import Plan
from tune_sgd.sweeps.messages import Ended, Started
from tune_sgd.sweeps.study import Study
from tune_sgd.utils.metrics import CANNOT_PAUSE

MOST, SAMPLES, BUDGET = 5, 4, 18


class Executor:
    """One call of a sweep, which runs one iteration at a time."""

    def __init__(self, path, is_adaptive, can_pause):
        search = {"scheduler": AdaptiveScheduler(max_iterations=MOST, budget=BUDGET, seed=0)}
        options = search | {"budget": BUDGET} if is_adaptive else {"num_samples": SAMPLES}
        plan = Plan(
            TRAINABLE, {"x": tune.uniform(0, 1)}, "loss", "min", 0, max_iterations=MOST, **options
        )
        self.study = (AdaptiveStudy if is_adaptive else Study)(Store(path), plan)
        self.search = getattr(self.study, "search", ())
        self.marks = {} if can_pause else {CANNOT_PAUSE: True}
        self.job, self.paused = None, {}

    def step(self):
        """Returns whether there was work."""
        study, search = self.study, self.search
        study.read_commands()
        for name in [name for name in self.paused if not search.is_paused(name)]:
            study.tell(Ended(self.paused.pop(name).trial_id))
        self.job = self.job or study.ask()
        if self.job is None and self.paused and search.up_next in self.paused:
            self.job = self.paused.pop(search.ask().trial_id)
        if (job := self.job) is None:
            return False
        name = job.trial_id
        study.tell(Started(name))
        iteration = study.ledger.trials[name].iteration + 1
        goes_on = True
        if name in search:
            search.tell(name, iteration, job.config["x"] / iteration)
            goes_on = search.go_on(name, can_pause=not self.marks)
        pauses = not goes_on and search.is_paused(name)
        if iterate(study, job, iteration, is_stopped=not (goes_on or pauses), **self.marks):
            self.job = None
        elif pauses:
            self.job, self.paused[name] = None, job
        return True


@settings(max_examples=60)
@given(
    st.booleans(),
    st.booleans(),
    st.lists(st.sampled_from(["step"] * 4 + ["kill", "add", "stop"]), min_size=5, max_size=25),
    st.randoms(),
)
def test_commands_and_kills_lose_and_double_nothing(is_adaptive, can_pause, actions, rng):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder)
        executor = Executor(path, is_adaptive, can_pause)
        executor.step()
        added, most = [], {}
        for action in actions:
            if action == "step":
                executor.step()
            elif action == "kill":
                executor = Executor(path, is_adaptive, can_pause)
            elif action == "add":
                added.append(10 + len(added))
                commands.add(path, {"x": added[-1]}, None)
            else:
                trial = rng.choice([*executor.study.ledger.trials.values()])
                most.setdefault(trial.id, trial.iteration + 1)
                commands.stop(path, trial.id)
        while executor.step():
            pass
        ledger = Store(path).ledger

    rows = collections.defaultdict(list)
    for event in (each for each in ledger.events if each["event"] == "saved"):
        rows[event["id"]].append(event["result"]["training_iteration"])
    assert all(own == [*range(1, len(own) + 1)] for own in rows.values())
    assert [trial.config["x"] for trial in ledger.trials.values() if trial.command] == added
    assert all(len(rows[name]) <= count for name, count in most.items())
    whole = [
        t for t in ledger.trials.values() if t.id not in most and (t.command or not is_adaptive)
    ]
    assert all(trial.iteration == MOST for trial in whole)
    spent = sum(trial.iteration for trial in ledger.trials.values() if not trial.command)
    if is_adaptive:
        assert spent == BUDGET if can_pause else BUDGET - MOST <= spent <= BUDGET
    else:
        assert ledger.drawn == SAMPLES

"""Driving a `Study` in Tune's place, with no process."""

from ray import tune
from ray.tune.search import Searcher

import tune_sgd
from tune_sgd.storage import history
from tune_sgd.storage.store import Store
from tune_sgd.sweeps.messages import Ended, InUse, Judged, Reported, Saved, Started

TRAINABLE = tune_sgd.as_trainable(lambda config, trial: None)
GRID = {"x": tune.grid_search([1, 2, 3])}


class Counting(Searcher):
    """Suggests 1, 2, 3 and so on up to `most`, and notes what it hears."""

    def __init__(self, most=99):
        super().__init__(metric="loss", mode="min")
        self.most = most
        self.count = 0
        self.heard = []

    def set_search_properties(self, metric, mode, config):
        return True

    def suggest(self, trial_id):
        self.count += 1
        return {"x": self.count} if self.count <= self.most else Searcher.FINISHED

    def on_trial_result(self, trial_id, result):
        self.heard.append((trial_id[-1], result["training_iteration"]))

    def on_trial_complete(self, trial_id, result=None, error=False):
        self.heard.append((trial_id[-1], "error" if error else "end"))


def iterate(study, job, iteration, *, is_stopped=False, **result):
    """One iteration with its checkpoint. Returns whether the trial has ended."""
    result = {"training_iteration": iteration, "loss": job.config["x"] / iteration} | result
    has_ended = study.tell(Reported(job.trial_id, result)) or is_stopped
    study.tell(Judged(job.trial_id, result | {"done": has_ended}))
    folder = study.path / job.trial_id / f"checkpoint_{iteration:06d}"
    folder.mkdir(parents=True)
    (folder / history.ORIGIN_FILE).write_text("null")
    study.tell(Saved(job.trial_id, folder.name, result, job.config))
    study.tell(InUse([]))
    if has_ended:
        study.tell(Ended(job.trial_id, result))
    return has_ended


def finish(study):
    """Runs all that is left. Returns the x and the number of each iteration."""
    steps = []
    while job := study.ask():
        study.tell(Started(job.trial_id))
        for iteration in range(job.result.get("training_iteration", 0) + 1, 99):
            steps.append((job.config["x"], iteration))
            if iterate(study, job, iteration):
                break
    study.close()
    return steps


def ends(study):
    """As the file has them."""
    return [trial.end for trial in Store(study.path).ledger.trials.values()]


def kept(study):
    return sorted(f"{p.parent.name[-1]}:{p.name[-1]}" for p in study.path.glob("*/checkpoint_*"))

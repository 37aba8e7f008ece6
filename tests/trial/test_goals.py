"""A trial learns its sweep's metrics, their modes and its last iteration."""

import json
import math

import pytest
from ray.tune.schedulers import ASHAScheduler, MedianStoppingRule, ResourceChangingScheduler
from ray.tune.search import ConcurrencyLimiter, Searcher

import tune_sgd
from tests.trial import sweeps
from tune_sgd.sweeps.defaults import with_defaults


def telling():
    def train(config, trial):
        for _ in trial.epochs():
            trial.report(a=1, b=2)

    class Telling(tune_sgd.as_trainable(train, num_workers=0)):
        def step(self):
            told = [self._session.spec.trial.metrics, self._goal().last_iteration]
            return super().step() | {"told": json.dumps(told)}

    return Telling


class Constant(Searcher):
    def suggest(self, trial_id):
        return {}

    def on_trial_complete(self, *args, **kwargs):
        pass

    def save(self, path):
        pass


RUNS = {
    "the run": (lambda: {"metric": "a", "mode": "max"}, {"a": "max"}),
    "no mode": (lambda: {"metric": "a"}, {"a": None}),
    "a wrapped scheduler": (
        lambda: {"scheduler": ResourceChangingScheduler(ASHAScheduler(metric="b", mode="min"))},
        {"b": "min"},
    ),
    "a searcher with two metrics": (
        lambda: {"search_alg": ConcurrencyLimiter(Constant(["a", "b"], ["max", "min"]), 1)},
        {"a": "max", "b": "min"},
    ),
}


@pytest.mark.parametrize("given_to", RUNS)
def test_under_tune_run(small_ray, tmp_path, given_to):
    options, modes = RUNS[given_to]
    (trial,) = sweeps.run(telling(), tmp_path, 1, reuse_actors=False, **options()).trials
    assert json.loads(trial.last_result["told"]) == [modes, 1]


def test_under_tuner_on_a_new_and_a_reused_actor(small_ray, tmp_path):
    options = {"metric": "b", "mode": "min", "num_samples": 2, "max_concurrent_trials": 1}
    results = sweeps.fit(telling(), tmp_path, 1, {}, **options)
    assert [json.loads(each.metrics["told"]) for each in results] == [[{"b": "min"}, 1]] * 2


def test_under_sweep(small_ray, tmp_path):
    scheduler = ASHAScheduler(metric="b", mode="min", max_t=2)
    found = tune_sgd.sweep(telling(), path=tmp_path, metric="a", mode="max", scheduler=scheduler)
    assert json.loads(found.history["told"].iloc[0]) == [{"a": "max", "b": "min"}, 2]


@pytest.mark.parametrize(
    ("scheduler", "limit", "last"),
    [
        (None, None, math.inf),
        (MedianStoppingRule(), 7, 7),
        (ASHAScheduler(max_t=5), 7, 5),
        (ASHAScheduler("time_total_s", max_t=5), 7, 7),
    ],
)
def test_the_last_iteration_that_sweep_binds(scheduler, limit, last):
    bound = with_defaults(tune_sgd.PyTorchTrainable, scheduler, "a", "min", limit)
    assert bound._bound_goal[:2] == ({"a": "min"}, last)

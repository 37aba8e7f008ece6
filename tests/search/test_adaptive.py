"""The policy of a search by budget, on made-up curves."""

import collections
import math

import numpy as np
import pytest
from curves import EPOCHS, MadeUp, replay
from hypothesis import given, settings
from hypothesis import strategies as st
from ray import tune

from tune_sgd import AdaptiveSearch, SettingsError

SPACE = {"x": tune.uniform(0, 1)}


def falling(config, iteration):
    return abs(config["x"] - 0.3) + 1 / iteration


def run(search, value=falling, at_once=1, curves=None):
    """Each trial's config and values. It checks that every job goes on where its trial stands."""
    curves = {} if curves is None else curves
    running = []
    while True:
        while len(running) < at_once and (job := search.ask()):
            assert job.start == len(curves.setdefault(job.trial_id, (job.config, []))[1]) < job.stop
            assert job.trial_id not in [each.trial_id for each in running]
            running.append(job)
        if not running:
            return curves
        for job in list(running):
            values = curves[job.trial_id][1]
            values.append(value(job.config, len(values) + 1))
            search.tell(job.trial_id, len(values), values[-1])
            if len(values) == job.stop or values[-1] != values[-1]:
                running.remove(job)


def spent(curves):
    return sum(len(values) for _, values in curves.values())


@settings(max_examples=30)
@given(st.integers(1, 40), st.integers(1, 120), st.integers(1, 4), st.integers(0, 99))
def test_the_budget_is_spent_and_the_leader_finished(most, budget, at_once, seed):
    curves = run(AdaptiveSearch(SPACE, "min", most, budget, seed), at_once=at_once)
    assert spent(curves) == budget
    assert max(len(values) for _, values in curves.values()) <= most
    leader = min((values for _, values in curves.values()), key=min)
    assert len(leader) == most or budget < most


def test_a_seed_repeats_and_max_mirrors_min():
    def configs(mode, sign, seed):
        search = AdaptiveSearch(SPACE, mode, 9, 60, seed)
        return [config for config, _ in run(search, lambda *at: sign * falling(*at)).values()]

    assert configs("min", 1, 0) == configs("max", -1, 0) != configs("min", 1, 1)


@pytest.mark.parametrize("kind", ["choices", "irrelevant", "noise", "slow starter"])
def test_it_beats_random_search_with_as_many_epochs(kind):
    ours, theirs = [], []
    for seed in range(3):
        task = MadeUp(kind, seed)
        ours.append(min(replay(AdaptiveSearch(task.space, "min", EPOCHS, 400, seed), task)))
        rng = np.random.default_rng(seed)
        draws = [{k: d.sample(random_state=rng) for k, d in task.space.items()} for _ in range(160)]
        theirs.append(np.reshape([task.curve(each).min() for each in draws], (20, 8)).min(1).mean())
    assert np.mean(ours) < np.mean(theirs)


def test_it_finds_what_wins_after_a_warm_up():
    """Whatever leads in the first 4 epochs has an x0 near 1, and so ends above 0.55."""
    for seed in range(3):
        task = MadeUp("warm-up", seed)
        assert min(replay(AdaptiveSearch(task.space, "min", EPOCHS, 800, seed), task)) < 0.45


def test_it_learns_where_trials_diverge_and_never_resumes_one():
    def value(config, iteration):
        return math.nan if config["x"] > 0.4 else falling(config, iteration)

    curves = list(run(AdaptiveSearch(SPACE, "min", 9, 120), value).values())
    assert all(len(values) == 1 for config, values in curves if config["x"] > 0.4)
    assert np.mean([config["x"] > 0.4 for config, _ in curves[15:]]) < 0.4


def test_a_search_in_which_all_diverge_ends():
    assert len(run(AdaptiveSearch(SPACE, "min", 9, 30), lambda *_: math.nan)) == 30


def test_a_trial_is_judged_only_once_it_has_a_score():
    def value(config, iteration):
        return None if iteration % 3 else falling(config, iteration)

    curves = run(AdaptiveSearch(SPACE, "min", 12, 90), value)
    assert sorted(len(values) for _, values in curves.values())[1] >= 3
    assert max(len(values) for _, values in curves.values()) == 12


def test_a_small_grid_runs_each_point_once_and_ends():
    space = {"x": tune.grid_search([0.1, 0.3, 0.9]), "kind": tune.choice(["a", "b"]), "n": 1}
    curves = run(AdaptiveSearch(space, "min", 5, 1000)).values()
    assert sorted((c["x"], c["kind"], len(values)) for c, values in curves) == [
        (x, kind, 5) for x in (0.1, 0.3, 0.9) for kind in "ab"
    ]


def test_initial_configs_come_first_whatever_the_budget():
    search = AdaptiveSearch(SPACE | {"n": 1}, "min", 9, 9, initial=[{"x": 5}, {"x": 0.5, "n": 2}])
    assert [c for c, _ in run(search).values()][:2] == [{"x": 5, "n": 1}, {"x": 0.5, "n": 2}]


def test_a_restored_search_goes_on_with_new_configs_and_its_paused_trials():
    first = run(AdaptiveSearch(SPACE, "min", 16, 50, initial=[{"x": 0.3}]))
    lengths = {name: len(values) for name, (_, values) in first.items()}
    search = AdaptiveSearch(SPACE, "min", 20, 300, initial=[{"x": 0.3}])
    for name, (config, values) in first.items():
        search.restore(name, config, values)
    curves = run(search, curves=first)
    assert spent(curves) == 300
    assert len({config["x"] for config, _ in curves.values()}) == len(curves) > len(lengths)
    assert any(len(curves[name][1]) > length for name, length in lengths.items())


def test_few_trials_stay_paused():
    search = AdaptiveSearch(SPACE, "min", 50, 400)
    paused = [len(values) for name, (_, values) in run(search).items() if search.is_paused(name)]
    assert max(collections.Counter(paused).values()) <= 8 < len(paused)


@settings(max_examples=20)
@given(st.integers(20, 150), st.integers(1, 3), st.integers(0, 99))
def test_trials_that_cannot_pause_are_stopped_at_a_rung_or_finished(budget, at_once, seed):
    search = AdaptiveSearch(SPACE, "min", 20, budget + at_once - 1, seed)
    done, running = collections.Counter(), []
    while True:
        while len(running) < at_once and (job := search.ask()):
            assert job.start == 0
            running.append(job)
        if not running:
            break
        for job in list(running):
            done[job.trial_id] += 1
            search.tell(job.trial_id, done[job.trial_id], falling(job.config, done[job.trial_id]))
            if not search.go_on(job.trial_id, can_pause=False):
                running.remove(job)
    assert budget - 20 < done.total() < budget + at_once
    assert {20} <= set(done.values()) <= {1, 4, 20}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"mode": "best"}, "mode='best'"),
        ({"budget": 0}, "budget=0"),
        ({"max_iterations": 2.5}, "max_iterations=2.5"),
        ({"initial": {"x": 1}}, "list of configs"),
        ({"initial": [{"xx": 1}]}, "Did you mean 'x'"),
        ({"initial": [SPACE]}, "range for x"),
        ({"space": {"x": {"min": 0, "max": 1}}}, "tune.uniform"),
        ({"space": {"x": tune.choice([])}}, "no option"),
    ],
)
def test_a_bad_argument_is_named(options, words):
    with pytest.raises(SettingsError, match=words):
        AdaptiveSearch(**{"space": SPACE, "mode": "min", "budget": 9} | options)

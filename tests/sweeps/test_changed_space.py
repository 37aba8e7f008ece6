"""A second call with other ranges or choices, with the tests in Tune's place."""

import pytest
from ray import tune

import tune_sgd
from tests.sweeps.studies import finish, iterate
from tune_sgd import SettingsError
from tune_sgd.sweeps.arguments import checked_search


@pytest.fixture
def run(call):
    """Returns the configs that a call has run."""

    def run(space, num_samples=1, **options):
        study = call(space, num_samples=num_samples, max_iterations=1, **options)
        configs = []
        while job := study.ask():
            iterate(study, job, 1)
            configs.append(job.config)
        return configs

    return run


def test_further_samples_come_from_the_new_range(run):
    run({"x": tune.uniform(0, 1)}, 4)
    assert run({"x": tune.uniform(5, 6)}, 4) == []
    new = run({"x": tune.uniform(5, 6)}, 6) + run({"x": tune.uniform(5, 6)}, 7)
    assert len({each["x"] for each in new if 5 <= each["x"] <= 6}) == len(new) == 3


def test_only_the_new_points_of_a_grid_run(run):
    run({"x": tune.grid_search([1, 2])})
    assert run({"x": tune.grid_search([0, 2, 3])}) == [{"x": 0}, {"x": 3}]
    assert run({"x": tune.grid_search([0, 2, 3])}) == []
    assert run({"x": tune.grid_search([1, 2])}) == []


def test_each_earlier_draw_gets_a_new_fold(run):
    old = run({"x": tune.uniform(0, 1), "fold": tune.grid_search([0, 1])}, 2)
    new = run({"x": tune.uniform(0, 1), "fold": tune.grid_search([0, 1, 2])}, 3)
    assert new[:2] == [each | {"fold": 2} for each in old[::2]]
    assert [each["fold"] for each in new[2:]] == [0, 1, 2]


def test_a_draw_outside_the_new_range_gets_no_new_fold(run):
    run({"x": tune.uniform(0, 1), "fold": tune.grid_search([0])}, 2)
    assert run({"x": tune.uniform(2, 3), "fold": tune.grid_search([0, 1])}, 2) == []


def test_new_choices_come_before_repeats_and_may_be_objects(run):
    run({"x": 1, "act": tune.choice([min, max])}, 2)
    assert run({"x": 1, "act": tune.choice([min, max, abs])}, 3) == [{"x": 1, "act": abs}]


def test_a_constant_may_become_a_range_and_back(run):
    run({"x": 1})
    assert run({"x": tune.choice([5])}, 2) == [{"x": 5}]
    assert run({"x": 7}, 3) == [{"x": 7}]


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"x": tune.uniform(0, 2), "data": "f(b)"}, "data was"),
        ({"x": tune.uniform(0, 1), "data": "f(a)", "y": tune.uniform(0, 1)}, "y was absent"),
    ],
)
def test_another_constant_or_another_key_is_another_sweep(run, space, message):
    run({"x": tune.uniform(0, 1), "data": "f(a)"})
    with pytest.raises(SettingsError, match=message):
        run(space)


def test_optuna_begins_anew_with_the_old_results(run):
    old = run({"x": tune.uniform(1, 2)}, 4, search=checked_search("optuna", 0))
    for count in (6, 7):
        searcher = checked_search("optuna", count)
        new = run({"x": tune.uniform(0, 90)}, count, search=searcher)
    known = [trial.value for trial in searcher._ot_study.trials]
    assert known[:4] == [each["x"] for each in old]
    assert (len(known), known[-1]) == (7, new[0]["x"])
    assert max(known) > 2


def test_an_unfinished_trial_of_the_old_space_goes_on_unheard(call):
    study = call({"x": tune.uniform(1, 2)}, search=checked_search("optuna", 0))
    iterate(study, job := study.ask(), 1)
    again = call({"x": tune.uniform(3, 4)}, search=checked_search("optuna", 0))
    assert finish(again) == [(job.config["x"], 2)]


def tried(search, loss):
    values = []
    while job := search.ask():
        values.append(job.config["x"])
        search.tell(job.trial_id, 1, loss(job.config["x"]))
    return values


@pytest.mark.parametrize(
    ("old", "new"), [(["a", "b"], ["c", "d"]), ([1, 2], [2, 3, 4]), (["a", "b"], ["b", "c"])]
)
def test_a_search_by_budget_tries_each_new_choice(old, new):
    search = tune_sgd.AdaptiveSearch({"x": tune.choice(new)}, "min", 1, budget=20)
    for value in old:
        search.restore(str(value), {"x": value}, [1.0])
    assert sorted(tried(search, lambda x: 1)) == [each for each in new if each not in old]


def test_a_search_by_budget_learns_from_the_old_range():
    def distance(has_learned, seed):
        space = {"x": tune.uniform(-10, 10)}
        search = tune_sgd.AdaptiveSearch(space, "min", 1, budget=4 + 20 * has_learned, seed=seed)
        for x in range(20 * has_learned):
            search.restore(str(x), {"x": x / 2 - 10}, [abs(x / 2 - 12)])
        return min(tried(search, lambda x: abs(x - 2)), key=lambda x: abs(x - 2))

    learned, fresh = (sum(abs(distance(each, n) - 2) for n in range(8)) for each in (True, False))
    assert learned < fresh / 2

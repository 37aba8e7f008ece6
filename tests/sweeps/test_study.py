"""A sweep's policy, with the tests in Tune's place. No process is started."""

import json
import re
import shutil

import numpy as np
import pytest
from ray import tune

from tests.sweeps.studies import GRID, Counting, ends, finish, iterate, kept
from tune_sgd import SettingsError
from tune_sgd.storage import ledger
from tune_sgd.sweeps.messages import (
    Ended,
    Judged,
    Saved,
    Started,
)


def test_each_config_runs_up_to_the_limit(call):
    study = call()
    assert finish(study) == [(1, 1), (1, 2), (2, 1), (2, 2), (3, 1), (3, 2)]
    assert ends(study) == ["limit"] * 3
    assert not study.was_interrupted
    assert not call().has_more


def test_sample_from_gets_the_config(call):
    space = GRID | {"twice": tune.sample_from(lambda config: 2 * config["x"])}
    assert call(space).ask().config == {"x": 1, "twice": 2}


def test_an_initial_config_runs_once_and_takes_no_point_of_a_grid(call):
    assert [x for x, _ in finish(call(initial=[{"x": 9}], max_iterations=1))] == [9, 1, 2, 3]
    assert finish(call(initial=[{"x": 9}, {"x": 7}], max_iterations=1)) == [(7, 1)]


def test_an_ordinary_ledger_has_the_documented_fields_alone(call):
    finish(study := call())
    events = map(json.loads, (study.path / ledger.FILE).read_text().splitlines())
    assert {" ".join(event) for event in events} == {
        "event format about keep sweep_id",
        "event limits",
        "event id config pickled",
        "event id checkpoint result is_new end",
    }


def test_no_more_trials_than_allowed_are_out_at_once(call):
    study = call(max_concurrent_trials=2, max_iterations=1)
    first, _, third = (study.ask() for _ in range(3))
    assert third is None
    iterate(study, first, 1)
    assert study.ask().config == {"x": 3}


def test_a_killed_sweep_goes_on_from_each_last_checkpoint(call):
    study = call()
    first, second = (study.ask() for _ in range(2))
    iterate(study, second, 1)
    assert study.was_interrupted
    again = call()
    assert [again.ask(), again.ask().checkpoint] == [
        first,
        study.path / second.trial_id / "checkpoint_000001",
    ]
    assert finish(call()) == [(1, 1), (1, 2), (2, 2), (3, 1), (3, 2)]


def test_more_samples_are_those_of_an_unbroken_sweep(call, tmp_path):
    options = {"space": {"x": tune.uniform(0, 1)}, "max_iterations": 1}
    extended = finish(call(num_samples=2, **options)) + finish(call(num_samples=5, **options))
    shutil.rmtree(tmp_path)
    tmp_path.mkdir()
    assert finish(call(num_samples=5, **options)) == extended
    assert len(set(extended)) == 5


def test_a_larger_limit_trains_on_only_the_trials_that_met_the_old_one(call):
    study = call(max_iterations=1, space={"x": tune.grid_search([1, 2, 3, 4])})
    iterate(study, study.ask(), 1, done=True)
    iterate(study, study.ask(), 1)
    study.tell(Ended(study.ask().trial_id, error="ValueError: no"))
    study.tell(Ended(study.ask().trial_id))
    assert ends(study) == ["done", "limit", "failed", "stopped"]
    assert finish(call(space=study.plan.space)) == [(2, 2)]
    assert finish(call(space=study.plan.space, force_resume=True)) == [(3, 1), (3, 2)]


def test_a_schedulers_stop_is_stored_with_the_checkpoint(call):
    study = call()
    iterate(study, study.ask(), 1, is_stopped=True)
    assert [event["end"] for event in study.ledger.events if "end" in event] == ["stopped"]


def test_asha_judges_the_results_at_the_old_limit_before_any_trial_trains_on(call):
    finish(call(max_iterations=1))
    study = call(scheduler=tune.schedulers.ASHAScheduler(metric="loss", mode="min"))
    assert finish(study) == [(1, 2)]
    assert ends(study) == ["limit", "stopped", "stopped"]


def test_a_trial_whose_checkpoint_is_gone_stays_behind(call):
    finish(study := call(max_iterations=1))
    shutil.rmtree(min(study.path.glob("*/checkpoint_*")))
    with pytest.warns(UserWarning, match="checkpoint_000001 was deleted"):
        assert finish(call()) == [(2, 2), (3, 2)]


def test_the_best_checkpoint_stays_and_the_last_of_a_trial_that_could_go_on(call):
    study = call(keep=1, max_iterations=3)
    job = study.ask()
    for iteration, loss in enumerate([0.1, 5, 6], 1):
        iterate(study, job, iteration, loss=loss)
    iterate(study, study.ask(), 1, is_stopped=True)
    assert kept(study) == ["0:1", "0:3"]


@pytest.mark.parametrize("is_clone", [False, True])
def test_a_clones_checkpoint_is_not_ranked_by_its_old_result(call, is_clone):
    study = call()
    job = study.ask()
    result = {"training_iteration": 1, "loss": 0.5}
    study.tell(Judged(job.trial_id, result))
    if is_clone:
        study.tell(Started(job.trial_id))
    study.tell(Saved(job.trial_id, "checkpoint_000001", result, job.config))
    assert study.retention.best == (None if is_clone else 0.5)


def test_a_mutated_config_is_the_one_that_goes_on(call):
    study = call()
    iterate(study, study.ask()._replace(config={"x": 7}), 1)
    assert call().ask().config == {"x": 7}


def test_a_searcher_is_not_asked_for_a_trial_that_would_only_queue(call):
    assert call(search=Counting()).ask(has_room=False) is None
    assert call().ask(has_room=False) is not None


def test_a_searcher_hears_each_result_and_end_once_across_calls(call):
    options = {"space": {}, "num_samples": 3}
    study = call(search=Counting(), **options)
    first, second, third = (study.ask() for _ in range(3))
    for job, iteration in [(first, 1), (first, 2), (second, 1)]:
        iterate(study, job, iteration)
    study.tell(Ended(third.trial_id, error="ValueError: no"))
    finish(call(search=(searcher := Counting()), max_iterations=3, **options))
    assert searcher.heard == [
        ("0", 1),
        ("0", "end"),
        ("1", 1),
        ("2", "error"),
        ("1", 2),
        ("1", "end"),
    ]


def test_a_searcher_that_has_run_out_is_not_asked_again(call):
    options = {"space": {}, "num_samples": 5, "max_iterations": 1}
    assert finish(call(search=Counting(most=2), **options)) == [(1, 1), (2, 1)]
    assert not call(search=Counting(), **options).has_more


@pytest.mark.parametrize(
    ("option", "message"),
    [
        (lambda n: tune.choice([lambda: n]), r"space\['act'\] changed"),
        (
            lambda n: tune.grid_search([np.arange(20_000) * (np.arange(20_000) != 99 + n)]),
            "changed",
        ),
        (lambda n: tune.sample_from(lambda _: n), "act was sample_from"),
    ],
)
def test_code_and_data_in_the_space_are_guarded(call, option, message):
    finish(call(space={"x": 1, "act": option(1)}))
    assert not call(space={"x": 1, "act": option(1)}).has_more
    with pytest.raises(SettingsError, match=message):
        call(space={"x": 1, "act": option(2)})


def test_a_releases_checksum_of_a_sampler_is_no_change(call):
    space = {"x": tune.sample_from(lambda _: 1)}
    finish(study := call(space=space))
    file = study.path / ledger.FILE
    text, count = re.subn(r"function \w+-\w+", "function 0123abcd", file.read_text())
    file.write_text(text)
    assert count == 1
    assert finish(call(space=space, max_iterations=3)) == [(1, 3)]

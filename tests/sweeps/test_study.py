"""A sweep's policy, with the tests in Tune's place. No process is started."""

import json
import re
import shutil

import numpy as np
import pytest
from ray import tune
from ray.tune.search import Searcher

import tune_sgd
from tune_sgd import SettingsError
from tune_sgd.storage import history, ledger
from tune_sgd.storage.store import Store
from tune_sgd.sweeps.arguments import Plan
from tune_sgd.sweeps.messages import (
    AddConfig,
    Ended,
    InUse,
    Judged,
    Reported,
    Saved,
    Started,
    StopSweep,
    StopTrial,
)
from tune_sgd.sweeps.study import Study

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


@pytest.fixture
def call(tmp_path):
    """Each call opens the folder anew, as after a kill."""

    def open_study(space=GRID, trainable=TRAINABLE, **options):
        plan = Plan(trainable, space, "loss", "min", 0, **{"max_iterations": 2} | options)
        return Study(Store(tmp_path), plan)

    return open_study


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
        "event format about keep",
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


def test_a_running_trial_stops_after_its_iteration_and_for_good(call):
    study = call(max_iterations=3)
    job = study.ask()
    study.command(StopTrial(job.trial_id))
    assert iterate(study, job, 1)
    assert (ends(study), kept(study)) == (["stopped"], ["0:1"])
    assert {x for x, _ in finish(call(max_iterations=4))} == {2, 3}


def test_a_trial_that_waits_or_is_at_the_limit_stops_at_once(call):
    study = call()
    first, second = (study.ask() for _ in range(2))
    for job, iteration in [(first, 1), (first, 2), (second, 1)]:
        iterate(study, job, iteration)
    study = call()
    study.command(StopTrial(first.trial_id))
    study.command(StopTrial(second.trial_id))
    assert finish(study) == [(3, 1), (3, 2)]
    assert ends(study) == ["stopped", "stopped", "limit"]


def test_an_unknown_trial_cannot_be_stopped(call):
    with pytest.raises(SettingsError, match="has no trial 'nobody'"):
        call().command(StopTrial("nobody"))


def test_a_stopped_sweep_waits_for_the_running_trials_alone_and_goes_on_later(call):
    study = call()
    running, _ = (study.ask() for _ in range(2))
    assert not study.should_stop([])
    study.command(StopSweep())
    assert study.ask() is None
    assert not study.should_stop([running.trial_id])
    iterate(study, running, 1)
    assert study.should_stop([running.trial_id])
    assert not study.was_interrupted
    assert finish(call()) == [(1, 2), (2, 1), (2, 2), (3, 1), (3, 2)]


def test_added_configs_run_next_and_take_no_samples_place(call):
    study = call(max_iterations=1)
    iterate(study, study.ask(), 1)
    study.command(AddConfig({"x": 8}))
    study.command(AddConfig({"x": 9}))
    assert study.total == 5
    iterate(study, study.ask(), 1)
    assert finish(call(max_iterations=1)) == [(9, 1), (2, 1), (3, 1)]


def test_an_added_config_is_completed_from_the_space(call):
    study = call(space={"x": tune.uniform(5, 6), "net": {"width": 8, "depth": 2}})
    study.command(AddConfig({"net": {"depth": 3}}))
    assert study.ask().config == {"x": pytest.approx(5.5, abs=0.5), "net": {"width": 8, "depth": 3}}


def test_a_searcher_never_hears_of_an_added_trial(call):
    options = {"space": {}, "max_iterations": 1}
    finish(study := call(search=Counting(), **options))
    study.command(AddConfig({"x": 9}))
    assert finish(study) == [(9, 1)]
    assert finish(call(search=(searcher := Counting()), num_samples=2, **options)) == [(2, 1)]
    assert searcher.heard == [("0", "end"), ("2", "end")]

"""Commands to a sweep and its status, with the tests in Tune's place."""

import json
import os
import subprocess
import sys
import time

import pytest
from ray import tune

from tests.sweeps.studies import Counting, ends, finish, iterate, kept
from tune_sgd import SettingsError
from tune_sgd.cli import main
from tune_sgd.storage import commands, heartbeat
from tune_sgd.storage.commands import AddConfig, StopSweep, StopTrial
from tune_sgd.sweeps.messages import Ended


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


def cli(*words):
    return main([*map(str, words)])


@pytest.mark.parametrize("has_result", [False, True])
@pytest.mark.parametrize("file_survives", [False, True])
def test_a_command_takes_effect_once_wherever_the_kill_comes(call, has_result, file_survives):
    study = call(max_iterations=1)
    job = study.ask()
    if has_result:
        iterate(study, job, 1)
    cli("add", study.path, "x=9")
    (file,) = commands.waiting(study.path)
    content = file.read_bytes()
    study.read_commands()
    study.read_commands()
    if file_survives:
        file.write_bytes(content)
    assert [x for x, _ in finish(call(max_iterations=1))].count(9) == 1
    assert finish(call(max_iterations=1)) == []
    assert commands.waiting(study.path) == []


def test_a_stop_holds_across_a_kill_that_comes_before_the_next_result(call):
    study = call(max_iterations=3)
    iterate(study, job := study.ask(), 1)
    cli("stop", study.path, job.trial_id)
    study.read_commands()
    again = call(max_iterations=3)
    assert {x for x, _ in finish(again)} == {2, 3}
    assert again.ledger.trials[job.trial_id].outcome == "stopped by you"


def test_a_stop_for_a_sweep_that_is_not_running_ends_the_next_call_alone(call, capsys):
    iterate(study := call(), study.ask(), 1)
    cli("stop", study.path)
    assert "next call will end at once" in capsys.readouterr().out
    assert finish(call()) == []
    assert len(finish(call())) == 5


def test_a_trial_from_another_has_its_checkpoint_and_trains_as_long_again(call):
    study = call(space={"x": 1, "y": 5}, keep=1)
    finish(study)
    (donor,) = study.ledger.trials
    cli("add", study.path, "x=0.5", "--from", donor)
    job = call(space=study.plan.space, keep=1).ask()
    assert job.config == {"x": 0.5, "y": 5}
    assert (job.checkpoint.parent.name, job.checkpoint.is_dir()) == (job.trial_id, True)
    assert finish(call(space=study.plan.space, keep=1)) == [(0.5, 3), (0.5, 4)]


SPACE = {"x": tune.uniform(0, 1), "net": {"name": "007", "sizes": (4, 2), "bias": True, "act": abs}}


def test_the_command_line_reads_values_as_the_sweep_has_them(call):
    iterate(study := call(space=SPACE), study.ask(), 1)
    cli("add", study.path, "x=1e-4", "net.name=010", "net/sizes=[8, 3]", "net.bias=False")
    net = {"name": "010", "sizes": (8, 3), "bias": False, "act": abs}
    study.read_commands()
    assert study.ask().config == {"x": 1e-4, "net": net}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("stop 7", "has no trial '7'. Its ids go from"),
        ("stop 0", "Did you mean"),
        ("add net.nam=a", "Did you mean 'net.name'"),
        ("add x", "has no value"),
        ("add x=0,01", "Give a number"),
        ("add x=1 x=2", "given twice"),
        ("add net.act=min", "takes an object"),
        ("add x=1 --from nobody", "has no trial 'nobody'"),
        ("add x=1 --from {second}", "has no checkpoint"),
        ("add x=1 --from {first}", "its loop is over"),
    ],
)
def test_a_mistake_is_an_error_at_once(call, capsys, words, message):
    study = call(space=SPACE, num_samples=2)
    first, second = study.ask(), study.ask()
    iterate(study, first, 1, done=True)
    command, *rest = words.format(first=first.trial_id, second=second.trial_id).split()
    assert cli(command, study.path, *rest) == 1
    assert message in capsys.readouterr().err
    assert commands.waiting(study.path) == []


@pytest.mark.parametrize(
    ("config", "message"),
    [({"x": tune.uniform(0, 1)}, "is a range"), ({"net.name": "a"}, "Nest"), (3, "Give a dict")],
)
def test_a_mistake_in_a_dict_is_an_error_at_once(call, config, message):
    with pytest.raises(SettingsError, match=message):
        commands.add(call(space=SPACE).path, config, None)


def test_a_folder_without_a_sweep_is_named(tmp_path, capsys):
    assert cli("status", tmp_path) == 1
    assert "holds no sweep" in capsys.readouterr().err


def test_status_shows_the_counts_the_leaders_and_what_runs(call, capsys):
    study = call(num_samples=2)
    first, second, third = (study.ask() for _ in range(3))
    for job, iteration in [(second, 1), (second, 2), (first, 1)]:
        iterate(study, job, iteration, loss=job.config["x"] ** 2 / iteration, num_workers=2)
    study.tell(Ended(third.trial_id, error="ValueError: no"))
    beat = heartbeat.Heartbeat(study.path)
    time.sleep(0.3)
    beat.beat({first.trial_id: "node7"})
    commands.add(study.path, {"x": 4}, None)
    cli("status", study.path, "--json")
    status = json.loads(capsys.readouterr().out)
    assert status["process"]["pid"] == os.getpid()
    assert status["counts"] == {"running": 1, "finished": 1, "failed": 1}
    assert [status[key] for key in ("planned_trials", "iterations", "waiting_commands")] == [
        6,
        3,
        1,
    ]
    assert [(row["score"], row["config"]) for row in status["leaderboard"]] == [
        (1, {"x": 1}),
        (2, {"x": 2}),
    ]
    assert [(row["host"], row["workers"]) for row in status["running"]] == [("node7", 2)]
    cli("status", study.path)
    assert "node7" in capsys.readouterr().out


def test_a_killed_sweep_is_not_running_and_status_needs_no_large_import(call):
    path = call().path
    code = f"""
import os, pathlib, sys
from tune_sgd.cli import main
from tune_sgd.storage.heartbeat import Heartbeat
Heartbeat(pathlib.Path({str(path)!r}))
main(["status", {str(path)!r}])
print(sorted({{"pandas", "ray", "torch"}} & sys.modules.keys()), flush=True)
os._exit(0)
"""
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert ("is running on" in printed, printed.splitlines()[-1]) == (True, "[]")
    assert heartbeat.read(path) is None

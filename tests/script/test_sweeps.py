"""Scripts under the command, `sweep` and `tune.run`."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from ray import tune

import tune_sgd
from tests.conftest import ROOT, is_alive, wait_until
from tune_sgd.cli import main

SCRIPT = """
import argparse, helper, tune_sgd
parser = argparse.ArgumentParser()
parser.add_argument("--x", type=int)
x = parser.parse_args().x
for epoch in range(1, 4):
    open("epoch", "w").write(f"{x} {epoch}")
    tune_sgd.report(loss=helper.loss(x, epoch))
"""
FILE = (
    "program: train.py\nmethod: grid\nmetric: {name: loss}\nparameters: {x: {values: [2, 1, 3, 0]}}"
)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(SCRIPT)
    Path("helper.py").write_text("def loss(x, epoch):\n    return x**2 / x / epoch")
    Path("sweep.yaml").write_text(FILE)


@pytest.mark.slow
def test_the_command_sweeps_extends_and_notices_changed_code(small_ray, capsys):
    assert main(["run", "sweep.yaml", "--count", "2", "--max-iterations", "2"]) == 0
    assert len(tune_sgd.load_experiment("results/sweep").history) == 4
    assert main(["run", "sweep.yaml"]) == 0
    assert "1 of 4 trials failed" in capsys.readouterr().out
    experiment = tune_sgd.load_experiment("results/sweep")
    rows = experiment.history.sort_values(["config/x", "training_iteration"])
    assert rows["loss"].tolist() == [x / epoch for x in (1, 2, 3) for epoch in (1, 2, 3)]
    assert (experiment.best_folder() / "epoch").read_text() == "1 3"
    assert experiment.best_command().endswith(" train.py --x=1")
    assert not list(Path("results").glob("*/*/.mirror"))
    with pytest.raises(tune_sgd.CheckpointError, match="best_folder"):
        experiment.best_model(lambda config: None)
    Path("helper.py").write_text("def loss(x, epoch):\n    return x")
    assert main(["run", "sweep.yaml"]) == 1
    assert "helper.py changed" in capsys.readouterr().err


@pytest.mark.slow
def test_the_status_tells_failure_and_check_finds_it_first(small_ray, capsys):
    assert main(["check", "sweep.yaml"]) == 0
    assert main(["check", "--metric", "val_loss", "--", "train.py", "--x=1"]) == 1
    assert "It logged ['loss']" in capsys.readouterr().err
    assert main(["run", "--metric", "loss", "--", "train.py", "--x=grid(0)"]) == 1
    assert "ZeroDivisionError" in capsys.readouterr().err


def test_a_function_is_a_program_and_a_target_ends_the_sweep(small_ray):
    Path("swept_function.py").write_text(
        "def train(config, trial):\n    trial.report(loss=config['x'])"
    )
    own = FILE.replace("train.py", "swept_function.py:train").replace("loss}", "loss, target: 1}")
    Path("sweep.yaml").write_text(own + "\ntune_sgd: {max_concurrent_trials: 1}")
    assert main(["run", "sweep.yaml"]) == 0
    assert tune_sgd.load_experiment("results/sweep").history["loss"].tolist() == [2, 1]


@pytest.mark.slow
def test_under_tune_run_a_script_is_stopped_but_never_paused(small_ray, tmp_path):
    trainable = tune_sgd.script.as_trainable("train.py", coordinator_cpus=0)
    call = {
        "config": {"x": tune.grid_search([1, 5])},
        "metric": "loss",
        "mode": "min",
        "verbose": 0,
    }
    call |= {
        "storage_path": str(tmp_path / "tune"),
        "max_concurrent_trials": 1,
        "reuse_actors": True,
    }
    analysis = tune.run(trainable, scheduler=tune.schedulers.ASHAScheduler(), **call)
    assert [trial.last_result["training_iteration"] for trial in analysis.trials] == [3, 1]
    assert Path(analysis.trials[1].path, "epoch").read_text() == "5 1"
    pbt = tune_sgd.PopulationBasedTraining(hyperparam_mutations={"x": [1, 2]})
    with pytest.raises(tune_sgd.SettingsError, match="not paused"):
        tune_sgd.sweep(trainable, {"x": 1}, path="pbt", metric="loss", scheduler=pbt)


@pytest.mark.release
def test_a_killed_command_leaves_no_process_and_the_same_one_goes_on(no_ray):
    waits = f"""
import os, subprocess, time
if not os.path.exists({str(Path.cwd() / "pids")!r}):
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    open({str(Path.cwd() / "pids")!r}, "w").write(f"{{os.getpid()}} {{os.getppid()}} {{child.pid}}")
    time.sleep(600)
tune_sgd.report(loss=0)
"""
    Path("train.py").write_text(SCRIPT + waits)
    command = [sys.executable, "-m", "tune_sgd", "run", "sweep.yaml", "--count", "1"]
    driver = subprocess.Popen(command)
    assert wait_until(lambda: Path("pids").exists() and Path("pids").read_text(), 120)
    driver.send_signal(signal.SIGKILL)
    driver.wait()

    assert wait_until(
        lambda: not any(is_alive(int(pid)) for pid in Path("pids").read_text().split())
    )
    subprocess.run(command, check=True)
    assert tune_sgd.load_experiment("results/sweep").history["loss"].tolist() == [2, 1, 2 / 3, 0]


@pytest.mark.release
@pytest.mark.parametrize("name", ["sweep", "sweep_ddp"])
def test_the_examples_learn(small_ray, name):
    Path("train.py").unlink()
    shutil.copytree(
        ROOT / "examples" / "script", "example", ignore=shutil.ignore_patterns("results")
    )
    assert main(["run", f"example/{name}.yaml", "--count", "3"]) == 0
    experiment = tune_sgd.load_experiment(f"results/{name}")
    assert experiment.history.filter(regex="^val.loss$").min().item() < 0.6
    assert (experiment.best_folder() / "model.pt").exists()
    assert Path("example/data/digits.pt").exists()

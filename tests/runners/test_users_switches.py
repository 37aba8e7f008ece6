"""Switches that the user sets at the top of a module or of the script hold in every trial."""

import importlib
import subprocess
import sys

import pytest
import torch
from ray import tune

import tune_sgd
from tests import toys
from tests.quick_trainer import begin
from tune_sgd.training.switches import Switches

SETTING = """
import torch, torch._dynamo
torch.set_float32_matmul_precision("high")
torch.backends.cudnn.benchmark = True
torch._dynamo.config.recompile_limit = 64
"""
WANTED = ["high", True, 64]


def switches():
    limit = torch._dynamo.config.recompile_limit
    return [torch.get_float32_matmul_precision(), torch.backends.cudnn.benchmark, limit]


def reporting(before=lambda: None):
    def train(config, trial):
        before()
        for _ in trial.epochs(1):
            trial.report(loss=config.get("x", 0), switches=switches())
            torch.backends.cudnn.benchmark = False  # The next trial must not see this.

    return train


@pytest.fixture
def set_in_script():
    saved = Switches()
    exec(SETTING)
    yield
    saved.restore()


def test_those_of_an_imported_module_hold_after_the_first_trial(trials, tmp_path):
    (tmp_path / "fast_models.py").write_text(SETTING)

    def imports():
        sys.path.append(str(tmp_path))
        importlib.import_module("fast_models")

    for _ in range(3):
        assert trials.of(reporting(imports), 1).rows()[0]["switches"] == WANTED


def test_compiler_options_of_a_hook_reach_a_loop(trials):
    trials.of(reporting(), 1, settings={"initialization_hook": lambda: exec(SETTING)})
    assert trials.rows()[0]["switches"] == WANTED


def test_those_of_the_script_reach_a_trainer_and_no_later_run(set_in_script, trainer):
    run = trainer(1)
    assert run.apply_all_workers(switches) == [WANTED]
    assert begin(run, **toys.REGRESSION).apply_all_workers(switches) == [["highest", False, 8]]


def test_those_of_the_script_reach_every_trial(small_ray, set_in_script, tmp_path):
    call = {"path": tmp_path, "metric": "loss", "max_concurrent_trials": 1}
    history = tune_sgd.sweep(reporting(), {"x": tune.grid_search([1, 2])}, **call).history
    assert [list(each) for each in history["switches"]] == [WANTED] * 2


def test_a_script_that_sets_nothing_sends_nothing():
    code = "from tune_sgd.training.switches import *; assert not any(Switches().of_script())"
    subprocess.run([sys.executable, "-c", code], check=True)

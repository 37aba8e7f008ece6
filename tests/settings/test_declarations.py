"""The declared settings against the manual, the signatures and the first release."""

import importlib.util
import inspect
import runpy
import subprocess
import sys

import pytest

from tests.conftest import ROOT
from tune_sgd import DistributedSGD, PyTorchTrainer
from tune_sgd.runners.operator.settings import OperatorSettings, TrainerSettings
from tune_sgd.runners.stepwise.settings import StepwiseSettings
from tune_sgd.settings.declaration import declarations
from tune_sgd.settings.sources import flat_names

FLAT_NAMES = """
    model_creator data_creator optimizer_creator loss_creator scheduler_creator scheduler_step_freq
    training_operator_cls initialization_hook config batch_size micro_batch_size dataloader_config
    shard_data data_seed data_keys seed precision use_fp16 max_grad_norm num_workers num_replicas
    use_gpu resources_per_worker strategy backend grad_shard_bytes find_unused_parameters
    max_retries min_workers timeout_s start_timeout_s coordinator_cpus placement_strategy
    steps_per_iteration validation_steps stop_on_divergence
"""


def test_the_flat_names_are_those_of_the_first_release():
    """A new one would take over a hyperparameter of that name. Declare it with flat=False."""
    assert set(flat_names(OperatorSettings)) == set(FLAT_NAMES.split())


def test_the_manual_lists_the_settings_as_they_are_declared():
    # Composer's venv lacks the extras, whose settings the manual lists too.
    if not all(map(importlib.util.find_spec, ["lightning", "accelerate"])):
        pytest.skip("needs the extras lightning and huggingface")
    tables = runpy.run_path(str(ROOT / "docs" / "settings_tables.py"))
    page = "\n".join(path.read_text() for path in tables["PAGES"])
    assert page == tables["with_fresh_tables"](page), "run docs/settings_tables.py"
    assert [name for name in declarations(OperatorSettings) if f"   ``{name}`` |" not in page] == []


@pytest.mark.parametrize(
    ("function", "group"),
    [(PyTorchTrainer, TrainerSettings), (PyTorchTrainer.as_trainable, OperatorSettings)],
)
def test_a_signature_names_every_setting(function, group):
    parameters = inspect.signature(function).parameters
    assert parameters.keys() == declarations(group).keys()
    positional = [name for name, p in parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert positional == ["model_creator", "data_creator", "optimizer_creator", "loss_creator"]


def test_distributed_sgd_names_every_setting():
    names = inspect.signature(DistributedSGD).parameters.keys()
    assert names - {"gpu", "others"} == declarations(StepwiseSettings).keys() - {"use_gpu"}


MISTAKES = """
from tune_sgd import PyTorchTrainer
trainer = PyTorchTrainer(print, print, num_workers=2, batch_size=8)
PyTorchTrainer(num_worker=2)
PyTorchTrainer.as_trainable(steps_per_iteration="5")
trainer._session.read(lambda runner: runner.sav(None))
trainer._session.change(lambda runner: runner.update_scheduler("high"))
"""


@pytest.mark.release
def test_mypy_checks_keywords_and_calls_on_replicas(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "mistakes.py").write_text(MISTAKES)
    command = [sys.executable, "-m", "mypy", "tune_sgd", tmp_path / "mistakes.py"]
    output = subprocess.run(command, cwd=ROOT, text=True, capture_output=True, check=False).stdout
    lines = {line.split(":")[1] for line in output.splitlines() if ": error" in line}
    assert lines == {"4", "5", "6", "7"}, output

"""What the first release documented or wrote still works."""

import pkgutil
import tarfile

import pytest
import torch
from ray import tune
from torch.utils.data import DataLoader

from tests import toys
from tests.conftest import ROOT
from tests.function import scripts
from tests.sweeps import killed
from tests.trial import released_sweep
from tune_sgd import load_experiment, load_model

DOCUMENTED = """
    CheckpointError DistributedSGD PopulationBasedTraining PyTorchTrainable PyTorchTrainer
    ReplicaError SettingsError TrainingOperator TuneSGDError load_experiment load_model loggers
    analysis.experiment.Experiment TrialContext as_trainable Experiment sweep init
"""
#: Tune's files name these by the modules that they were defined in.
PICKLED = """
    replica.operator.TrainingOperator trial.pbt.PopulationBasedTraining trial.pbt._explore
    trial.loggers.JsonLogger trial.loggers.CsvLogger trial.loggers.TensorBoardLogger
    trial.pytorch.PyTorchTrainable trainer.PyTorchTrainer checkpoint.load_model
    errors.ReplicaSettingsError errors.ReplicaLostError errors.ReplicaStuckError
    trial.function.LoopTrainable runners.function.settings.FunctionSettings
    lightning.trainable.LightningTrainable lightning.settings.LightningSettings
    huggingface.trainable.TransformersTrainable huggingface.settings.TransformersSettings
"""


@pytest.mark.parametrize("path", (DOCUMENTED + PICKLED).split())
def test_a_released_name_still_imports(path):
    assert pkgutil.resolve_name(f"tune_sgd.{path}").__name__ == path.rpartition(".")[2]


def test_a_bound_trainable_keeps_the_name_that_a_restore_asks_for():
    assert released_sweep.trainable().__name__ == "PyTorchTrainable_234a6c"


def test_a_functions_stored_checkpoint_resumes_inside_its_epoch(trials):
    train = scripts.reporting_inside_epochs
    rows = trials.of(train, saved=ROOT / "tests" / "data" / "function_format_1.pt").rows()
    assert [row["global_step"] for row in rows] == [10, 12, 14, 16, 18]
    toys.assert_close(trials.weights(), scripts.untouched(train).modules[0])


def test_a_stored_killed_sweep_is_finished(small_ray, tmp_path):
    with tarfile.open(ROOT / "tests" / "data" / "killed_sweep_ledger_1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    assert len(load_experiment(tmp_path / "sweep").history) == 4
    # The trainable's checksum is of bytecode, which another Python compiles differently.
    options = {"num_samples": 1, "max_iterations": 4, "force_resume": True}
    resumed, unbroken = (killed.run(tmp_path / name, **options) for name in ("sweep", "new"))
    losses = resumed.history["val_loss"].tolist()
    assert len(losses) == 4
    torch.manual_seed(1)
    if torch.dropout(torch.ones(32), 0.1, True).eq(0).nonzero().flatten().tolist() != [20, 21, 27]:
        pytest.skip("This torch draws other dropout masks than the one that wrote the sample")
    assert losses == pytest.approx(unbroken.history["val_loss"].tolist(), rel=1e-4)


def test_an_interrupted_pbt_sweep_of_the_first_release_is_finished(small_ray, tmp_path):
    with tarfile.open(ROOT / "tests" / "data" / "interrupted_pbt_format_1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    assert len(load_experiment(tmp_path / "sweep").history) == 10

    results = tune.Tuner.restore(
        str(tmp_path / "sweep"), released_sweep.trainable(), param_space=released_sweep.space()
    ).fit()

    assert not results.errors
    experiment = load_experiment(tmp_path / "sweep")
    for result in results:
        # The clone keeps its mutation. Tune forgets PBT's own state, so it may exploit again.
        rates = experiment.lineage(result.metrics["trial_id"])["config/lr"].tolist()
        assert (rates[:4], len(rates)) == ([0.05] * 4, 6)
        assert rates[4:] == [0.0123] * 2 or result.metrics["trial_id"] != "148c1_00000"
        model = toys.initial()
        optimizer = toys.sgd(model, {})
        for rate in rates:
            optimizer.param_groups[0]["lr"] = rate
            for inputs, target in DataLoader(toys.points(103), 6):
                optimizer.zero_grad()
                torch.nn.functional.mse_loss(model(inputs), target).backward()
                optimizer.step()
        toys.assert_close(toys.flat(load_model(result.checkpoint, toys.mlp)), model)

"""What a release documented or wrote still works."""

import base64
import pickle
import pkgutil
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch
from ray import tune
from torch.utils.data import DataLoader

from tests import toys
from tests.conftest import ROOT
from tests.function import scripts
from tests.sweeps import killed
from tests.trial import released_function, released_sweep
from tune_sgd import SettingsError, load_experiment, load_model

DOCUMENTED = """
    CheckpointError DistributedSGD PopulationBasedTraining PyTorchTrainable PyTorchTrainer
    ReplicaError SettingsError TrainingOperator TuneSGDError load_experiment load_model loggers
    analysis.experiment.Experiment TrialContext as_trainable Experiment sweep init
"""
SAMPLES = ROOT / "tests" / "data"


def unpacked(sample, folder):
    with tarfile.open(SAMPLES / sample) as archive:
        archive.extractall(folder, filter="data")


def pickled_names(content):
    """Our classes in a file's pickles, which Tune stores as hex and the ledger as base64."""
    for module, name in re.findall(rb"(tune_sgd\.[\w.]+)\x94\x8c.(\w+)", content, re.DOTALL):
        yield module.decode(), name.decode()
    for text in re.findall(rb"800[45]95(?:[0-9a-f]{2})+", content):
        yield from pickled_names(bytes.fromhex(text.decode()))
    for text in re.findall(rb"gA[QU][VW][\w+/=]+", content):
        yield from pickled_names(base64.b64decode(text))


@pytest.mark.parametrize("path", DOCUMENTED.split())
def test_a_released_name_still_imports(path):
    assert pkgutil.resolve_name(f"tune_sgd.{path}").__name__ == path.rpartition(".")[2]


def test_a_config_that_held_any_public_name_still_unpickles():
    """In a new process, where the pickle itself causes the first import."""
    code = "import pickle, sys; print(len(pickle.load(sys.stdin.buffer)))"
    with (SAMPLES / "public_names.pkl").open("rb") as file:
        assert int(subprocess.check_output([sys.executable, "-c", code], stdin=file)) == 25


@pytest.mark.parametrize("sample", [path.name for path in sorted(SAMPLES.glob("*.tar.gz"))])
def test_every_class_that_a_stored_experiment_names_is_found(sample, tmp_path):
    unpacked(sample, tmp_path)
    files = filter(Path.is_file, tmp_path.rglob("*"))
    names = {name for file in files for name in pickled_names(file.read_bytes())}
    assert names
    for module, name in names:
        assert isinstance(pickle.loads(f"c{module}\n{name}\n.".encode()), type)


@pytest.mark.parametrize("front", ["sweep", "tune"])
def test_a_functions_interrupted_sweep_is_finished(small_ray, tmp_path, front):
    unpacked("function_sweeps_history_2.tar.gz", tmp_path)
    if front == "sweep":
        released_function.by_sweep(tmp_path, keep=None)
    else:
        released_function.by_tune(tmp_path, resume="AUTO")
    # Under plain Tune, the history also keeps the row that the kill left without a checkpoint.
    rows = load_experiment(tmp_path / front).history
    history = rows if front == "sweep" else rows.drop_duplicates(["trial_id", "epoch", "loss"])
    assert history["training_iteration"].tolist() == [1, 2, 3] * (3 if front == "sweep" else 2)
    for trial_id, rows in history.groupby("trial_id"):
        config = {"lr": rows["config/lr"].iloc[0]}
        expected = toys.plain_training(DataLoader(toys.points(24), 6), 3, config=config)
        last = max((tmp_path / front).glob(f"*{trial_id}*/checkpoint_*"))
        toys.assert_close(toys.flat(load_model(last, toys.mlp)), expected)


def test_a_bound_trainable_keeps_the_name_that_a_restore_asks_for():
    assert released_sweep.trainable().__name__ == "PyTorchTrainable_234a6c"


def test_a_functions_stored_checkpoint_resumes_inside_its_epoch(trials):
    train = scripts.reporting_inside_epochs
    rows = trials.of(train, saved=SAMPLES / "function_format_1.pt").rows()
    assert [row["global_step"] for row in rows] == [10, 12, 14, 16, 18]
    toys.assert_close(trials.weights(), scripts.untouched(train).modules[0])


def test_a_stored_killed_sweep_is_finished(small_ray, tmp_path):
    unpacked("killed_sweep_ledger_1.tar.gz", tmp_path)
    assert len(load_experiment(tmp_path / "sweep").history) == 4
    options = {"num_samples": 1, "max_iterations": 4}
    resumed, unbroken = (killed.run(tmp_path / name, **options) for name in ("sweep", "new"))
    losses = resumed.history["val_loss"].tolist()
    assert len(losses) == 4
    torch.manual_seed(1)
    if torch.dropout(torch.ones(32), 0.1, True).eq(0).nonzero().flatten().tolist() != [20, 21, 27]:
        pytest.skip("This torch draws other dropout masks than the one that wrote the sample")
    assert losses == pytest.approx(unbroken.history["val_loss"].tolist(), rel=1e-4)


def test_a_stored_sweep_is_guarded_once_it_has_been_resumed(small_ray, tmp_path, monkeypatch):
    unpacked("killed_sweep_ledger_1.tar.gz", tmp_path)
    killed.run(tmp_path / "sweep", num_samples=1, max_iterations=1)
    monkeypatch.setitem(toys.REGRESSION, "model_creator", lambda config: torch.nn.Linear(1, 1))
    with pytest.raises(SettingsError, match="model_creator changed"):
        killed.run(tmp_path / "sweep", num_samples=1, max_iterations=1)


def test_an_interrupted_pbt_sweep_of_the_first_release_is_finished(small_ray, tmp_path):
    unpacked("interrupted_pbt_format_1.tar.gz", tmp_path)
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

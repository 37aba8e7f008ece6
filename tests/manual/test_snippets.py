"""The snippets that stand for a part of the reader's program, each with a small rest of one."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
import ray
import torch
from ray import tune
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import tune_sgd
from tests import toys
from tests.conftest import ROOT, wait_until
from tests.manual.pages import blocks_of, run_commands, run_page
from tune_sgd import PyTorchTrainer, TrainingOperator

pytestmark = pytest.mark.release
CREATORS = {
    "model_creator": toys.classifier,
    "data_creator": toys.class_data,
    "optimizer_creator": toys.sgd,
    "loss_creator": nn.CrossEntropyLoss,
}
SPACE = {"lr": tune.loguniform(1e-3, 0.1)}


def train(config, trial):
    for _ in trial.epochs(2):
        trial.report(val_accuracy=config["lr"])


@pytest.fixture
def given(tmp_path, monkeypatch):
    """What the snippets take for granted."""
    monkeypatch.chdir(tmp_path)
    modules = {"os": os, "ray": ray, "torch": torch, "nn": nn, "tune": tune, "tune_sgd": tune_sgd}
    return modules | {
        **{kind.__name__: kind for kind in (PyTorchTrainer, TrainingOperator, Subset)},
        "creators": CREATORS,
        "make_model": toys.classifier,
        "make_data": toys.class_data,
        "make_optimizer": toys.sgd,
        "train": train,
        "trainable": PyTorchTrainer.as_trainable(**CREATORS),
        "space": SPACE,
        "dataset": toys.points(60, classes=3),
        "test_set": toys.points(20, 2, classes=3),
    }


@pytest.fixture
def swept(small_ray, given):
    options = {"metric": "val_loss", "num_samples": 4, "max_iterations": 2}
    experiment = tune_sgd.sweep(given["trainable"], SPACE, path="results/mlp", **options)
    return given | {"experiment": experiment}


def test_analysis(swept):
    run_page("analysis", swept)
    run_commands("analysis")
    assert all(map(os.path.isfile, ["curves.png", "page.html", "history.parquet"]))


def test_steering(swept):
    run_commands("steering", TRIAL=swept["experiment"].trials["trial_id"][0])
    assert swept["experiment"].status()["waiting_commands"] == 4


def test_winner(swept):
    script = run_page("winner", swept)
    assert (script["outputs"].shape, len(script["folds"].trials)) == ((20, 3), 12)
    assert [*script["best"]] == ["lr"]


def test_trackers(small_ray, given):
    run_page("trackers", given)
    import mlflow

    assert len(mlflow.search_runs(experiment_names=["mlp"])) == 1


def test_schedulers(small_ray, given):
    history = run_page("schedulers", given)["experiment"].history
    assert history["lr"].nunique() > 4, "PBT mutated nothing"
    assert history["lr"].tolist() == pytest.approx(history["config/lr"].tolist())


def test_check(small_ray, given, capsys):
    run_page("check", given)
    assert "pause: same" in capsys.readouterr().out


def test_ray(no_ray, start_ray, given):
    start_ray(None)
    assert "``tune_sgd.init(num_cpus=4)``" in (ROOT / "docs" / "ray.rst").read_text()
    tune_sgd.init(num_cpus=4)
    assert ray.cluster_resources()["CPU"] == 4
    ray.shutdown()


def test_debugging(small_ray, given):
    def fails_if_large(config, trial):
        assert config["lr"] < 1 or os.getpid() == here
        train(config, trial)

    here = os.getpid()
    space = {"lr": tune.grid_search([0.1, 2])}
    tune_sgd.sweep(fails_if_large, space, path="results/mlp", metric="val_accuracy")
    assert run_page("faults", given | {"train": fails_if_large})["config"] == {"lr": 2}


def test_exchange(small_ray, given):
    with PyTorchTrainer(**CREATORS, num_workers=0) as trainer:
        run_page("exchange", given | {"trainer": trainer})
    assert os.path.isfile("trace.json")


def test_gpus(given):
    lines = blocks_of("gpus", "python")[0].strip().splitlines()
    requests = [eval(line, given).default_resource_request({}) for line in lines]
    assert [each.required_resources["GPU"] for each in requests] == [2, 0.25, 1]


@pytest.mark.parametrize("page", ["workers", "large-models"])
def test_a_trainable_for_several_workers(big_ray, given, page):
    def layers(count):
        return nn.Sequential(*(nn.Linear(4, 4) for _ in range(count)), nn.Linear(4, 1))

    rest = {"Transformer": layers, "make_model": toys.mlp, "make_data": toys.regression_data}
    trainable = run_page(page, given | rest)["trainable"]
    options = {"path": "results", "metric": "val_loss", "max_iterations": 1}
    assert tune_sgd.sweep(trainable, {"layers": 2}, **options).history["val_loss"][0] < 9


def test_data(small_ray, given):
    import pandas as pd

    pd.DataFrame({"x": range(9)}).to_parquet("rows.parquet")
    files = dict.fromkeys(["TRAIN", "VALIDATION"], os.path.abspath("rows.parquet"))
    assert [each.count() for each in run_page("data", given | files)["make_data"]({})] == [9, 9]


def masked(config):
    inputs, targets = toys.points(40).tensors
    return TensorDataset(inputs, targets, (inputs[:, :1] > -1).float())


def test_operators(trainer, given):
    from sklearn.metrics import f1_score

    page = run_page("operators", given | {"f1_score": f1_score})
    own_step = type("OwnStep", (TrainingOperator,), {"train_batch": page["train_batch"]})
    for kind, settings in [(page["Masked"], {"data_creator": masked}), (own_step, {})]:
        run = trainer(0, training_operator_cls=kind, **settings)
        assert run.train()["train_loss"] > run.train(20)["train_loss"]
    run = trainer(0, **CREATORS, training_operator_cls=page["WithF1"])
    assert 0 < run.validate()["val_f1"] < 1


def test_loop(given):
    model, views = nn.Linear(4, 2), torch.randn(2, 6, 4)
    rest = {"trial": tune_sgd.TrialContext(seed=0), "model": model, "mask": views[0, :, 0] < 9}
    rest |= {"first_view": views[0], "second_view": views[1], "errors": model(views[0]).square()}
    run_page("loop", given | rest | {"cross_entropy": nn.functional.cross_entropy})
    assert model.weight.grad.any()


def test_lightning(small_ray, given):
    import lightning
    from lightning.pytorch.callbacks import EarlyStopping

    class Classifier(lightning.LightningModule):
        loss_weight = run_page("frameworks")["loss_weight"]

        def __init__(self, lr, dropout):
            super().__init__()
            self.save_hyperparameters()
            self.net = toys.mlp({"dropout": dropout})

        def training_step(self, batch, _):
            return (self.net(batch["x"]) - batch["y"]).square()[batch["mask"]].mean()

        def validation_step(self, batch, _):
            self.log("val_loss", self.training_step(batch, _), batch_size=len(batch["x"]))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.hparams.lr)

    def data(batch_size):
        rows = [{"x": x, "y": y, "mask": x[0] > -1} for x, y in toys.points(128)]
        return DataLoader(rows, batch_size), DataLoader(rows, batch_size)

    rest = {"Classifier": Classifier, "MyDataModule": data, "EarlyStopping": EarlyStopping}
    script = run_page("lightning", given | rest)
    experiment = script["experiment"]
    assert script["module"].hparams.lr == experiment.best_config()["lr"]


def test_transformers(small_ray, given):
    import transformers

    shape = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=9, num_hidden_layers=1, **shape)
    transformers.BertModel(config).save_pretrained("bert")
    rows = [{"input_ids": [n % 9, 1], "labels": n % 2} for n in range(32)]
    names = "TrainingArguments", "Trainer", "AutoModelForSequenceClassification"
    rest = {name: getattr(transformers, name) for name in names}
    rest |= {"MODEL": os.path.abspath("bert"), "train": rows, "held_out": rows, "tokenizer": None}
    script = run_page("transformers", given | rest)
    experiment = script["experiment"]
    data = [{key: torch.tensor(value) for key, value in row.items()} for row in rows]
    scores = experiment.evaluate(script["make_trainer"], data)
    assert scores["test_loss"] == pytest.approx(experiment.history["eval_loss"].min())


def test_porting(small_ray, given):
    kinds = ROOT / "tests" / "script" / "kinds"
    shutil.copytree(kinds / "conf", "conf")
    Path("app.py").write_text((kinds / "with_hydra.py").read_text().replace("loss=", "loss "))
    run_commands("porting")
    assert tune_sgd.load_experiment("results/app").trials["loss"].nunique() == 4


@pytest.mark.parametrize(("block", "cpus"), [(0, None), (1, 1)])
def test_slurm(no_ray, given, block, cpus):
    """The job has one node, since a Ray on loopback admits no second. Its processes end with it."""
    stand_ins = {"srun": 'shift 4; exec "$@"', "scontrol": "echo 127.0.0.1"}
    for name, line in stand_ins.items():
        Path(name).write_text(f"#!/bin/sh\n{line}\n")
        Path(name).chmod(0o755)
    Path("my_sweep.py").write_text(
        "import ray, tune_sgd\n"
        "tune_sgd.sweep(lambda config, trial: trial.report(loss=1), path='out', metric='loss')\n"
        "open('cpus', 'w').write(str(ray.cluster_resources()['CPU']))\n"
    )
    Path("job.sh").write_text(blocks_of("clusters", "bash")[block] + "\ntouch ended; sleep 300\n")
    own = {"SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "1", "RAY_TMPDIR": tempfile.mkdtemp()}
    own["PATH"] = os.pathsep.join(
        [os.getcwd(), os.path.dirname(sys.executable), os.environ["PATH"]]
    )
    job = psutil.Popen(["bash", "job.sh"], env=os.environ | own, stdin=subprocess.DEVNULL)
    try:
        assert wait_until(Path("ended").exists, 60)
    finally:
        for process in [*job.children(recursive=True), job]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        job.wait()
        shutil.rmtree(own["RAY_TMPDIR"], ignore_errors=True)
    assert float(Path("cpus").read_text()) == (cpus or len(os.sched_getaffinity(0)))

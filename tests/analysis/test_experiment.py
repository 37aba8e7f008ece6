import functools
import json
import math
import shutil
import subprocess
import sys
import types

import pandas as pd
import pyarrow.fs
import pytest
import torch
from ray import tune
from ray.train._internal.storage import StorageContext
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata, plugin_data_pb2

from tests import toys
from tests.analysis.folders import Sweep
from tests.conftest import ROOT
from tests.faults import fired, with_faults
from tests.trial import sweeps
from tune_sgd import (
    CheckpointError,
    PopulationBasedTraining,
    SettingsError,
    TuneSGDError,
    load_experiment,
    loggers,
)
from tune_sgd.storage.history_writer import HistoryWriter


@pytest.fixture
def pbt(tmp_path):
    """c is cloned from b, which was cloned from a. d diverges, and e fails at once."""
    sweep = Sweep(tmp_path / "été 2026")
    config = {"lr": 0.1, "betas": (0.9, 0.99), "config": {"width": 8}, "model_creator": toys.mlp}
    a = sweep.attempt("a", config, [0.9, 0.8, 0.7, 0.6], saves=[2, 4])
    sweep.attempt("b", config | {"lr": 0.5}, [1.5, 1.4])
    b = sweep.attempt(
        "b", config | {"lr": 0.08}, [0.5, 0.1], first=3, restore=a[2], saves=[3], late=7
    )
    sweep.attempt("c", config | {"lr": 0.9}, [2.0, 2.0, 2.0, 2.0])
    sweep.attempt("c", config | {"lr": 0.06}, [0.3], first=4, restore=b[3], saves=[4])
    sweep.attempt("d", config | {"lr": 9.0}, [1e30], saves=[1])
    sweep.fail("e", {"lr": -1.0}, "Traceback\n\x1b[36mValueError: a negative rate\x1b[39m\n")
    return sweep.snapshot()


def test_the_history_has_each_row_with_its_own_config(pbt):
    history = load_experiment(pbt).history
    b = history[history["trial_id"] == "b"]
    assert len(history) == 14
    assert b["config/lr"].tolist() == [0.5, 0.5, 0.08, 0.08]
    assert b["late"].tolist() == pytest.approx([math.nan, math.nan, 7, 7], nan_ok=True)
    assert b.iloc[0][["config/betas", "config/width", "config/model_creator"]].tolist() == [
        (0.9, 0.99),
        8,
        "mlp",
    ]
    kinds = history.dtypes[
        ["training_iteration", "val_loss", "diverged", "config/lr", "config/width"]
    ]
    assert [dtype.kind for dtype in kinds] == list("ifbfi")
    assert history.loc[history["diverged"], ["val_loss", "val_accuracy"]].isna().all(axis=None)


def test_the_trials_have_their_status_error_and_last_scores(pbt):
    trials = load_experiment(pbt).trials.set_index("trial_id")
    assert trials["status"].tolist() == ["TERMINATED"] * 4 + ["ERROR"]
    assert trials.loc["c", ["val_loss", "config/lr"]].tolist() == [0.3, 0.06]
    assert trials.loc["e", ["error", "config/lr"]].tolist() == [
        "Traceback\nValueError: a negative rate",
        -1,
    ]


def test_the_best_has_a_checkpoint_and_a_better_row_is_mentioned(pbt):
    experiment = load_experiment(pbt)
    with pytest.warns(
        UserWarning, match=r"is 0\.3\. Trial b reached 0\.1 at iteration 4, which has none"
    ):
        assert experiment.best_checkpoint() == pbt / "trial_c" / "checkpoint_000000"
    with pytest.warns(UserWarning, match="has none"):
        assert experiment.best_config("val_accuracy") == {
            "lr": 0.06,
            "betas": (0.9, 0.99),
            "config": {"width": 8},
        }
    with pytest.warns(UserWarning, match="has none"):
        assert experiment.best_checkpoint("val_accuracy", "min").parent.name == "trial_a"

    # Deleted by num_to_keep, and overwritten by a restored sweep.
    shutil.rmtree(pbt / "trial_c" / "checkpoint_000000")
    (pbt / "trial_b" / "checkpoint_000000" / "origin.json").write_text("null")
    with pytest.warns(UserWarning, match=r"is 0\.6\."):
        assert load_experiment(pbt).best_checkpoint() == pbt / "trial_a" / "checkpoint_000001"
    for checkpoint in pbt.glob("trial_a/checkpoint*"):
        shutil.rmtree(checkpoint)
    with pytest.raises(CheckpointError, match="checkpoint_frequency=1"):
        load_experiment(pbt).best_checkpoint()


def test_the_lineage_follows_the_weights(pbt):
    lineage = load_experiment(pbt).lineage("c")
    assert lineage[["trial_id", "training_iteration", "config/lr"]].values.tolist() == [
        ["a", 1, 0.1],
        ["a", 2, 0.1],
        ["b", 3, 0.08],
        ["c", 4, 0.06],
    ]
    with pytest.raises(TuneSGDError, match=r"No trial 'e' has results.*a, b, c, d"):
        load_experiment(pbt).lineage("e")


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_moved_killed_or_remote_folder_loads(pbt, tmp_path):
    expected = load_experiment(pbt).history
    moved = pbt.rename(tmp_path / "moved ü")
    for source in (moved, f"{moved}/", moved.as_uri()):
        pd.testing.assert_frame_equal(load_experiment(source).history, expected)
    bucket = pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem())
    pd.testing.assert_frame_equal(load_experiment("moved ü", bucket).history, expected)

    for file in (moved / "trial_a" / "tune_sgd_history.jsonl", *moved.glob("experiment_state*")):
        file.write_text(file.read_text() + '{"trial_id": "a", "val_lo')
    killed = load_experiment(moved)
    pd.testing.assert_frame_equal(killed.history, expected)
    assert killed.trials.set_index("trial_id")["status"]["a"] == "UNKNOWN"
    Sweep(moved).attempt("a", {"lr": 0.1}, [0.55], first=5)
    assert len(load_experiment(moved).history) == len(expected) + 1


@pytest.mark.parametrize("end", [b"\r\n", b"\r"])
def test_other_line_ends_and_a_byte_order_mark_change_nothing(pbt, end):
    expected = load_experiment(pbt).history
    for file in pbt.glob("*/*.jsonl"):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", end))
    pd.testing.assert_frame_equal(load_experiment(pbt).history, expected)


@pytest.mark.parametrize(
    ("number", "old", "new", "kept"),
    [
        (3, "1.5", "?", [1.4, 0.5, 0.1]),
        (4, "1.4", "?", [1.5, 0.5, 0.1]),
        (7, '"trial_id": "b",', "", [1.5, 1.4, 0.1]),
        (9, "0.1,", "?,", [1.5, 1.4, 0.5]),
        (8, '"time_s": 0.1', '"time_s": "0.1"', [1.5, 1.4, 0.5, 0.1]),
        (8, '"iteration"', '"other"', [1.5, 1.4, 0.5, 0.1]),
        (2, '"format": 2', '"format": "2"', [0.5, 0.1]),
        (6, '"lr": 0.08', '"lr": ?', [1.5, 1.4]),
        (6, '"parent"', '"other"', [1.5, 1.4]),
        (6, '"start"', '"strat"', [1.5, 1.4]),
    ],
)
def test_a_damaged_line_is_named_and_no_row_gets_another_config(pbt, number, old, new, kept):
    file = pbt / "trial_b" / "tune_sgd_history.jsonl"
    lines = file.read_text().split("\n")
    lines[number - 1] = lines[number - 1].replace(old, new)
    file.write_text("\n".join(lines))
    with pytest.warns(UserWarning, match="trial_b") as caught:
        rows = load_experiment(pbt).history.query("trial_id == 'b'")
    said = [str(each.message) for each in caught]
    assert f"damaged line {number} of" in said[0]
    assert ("Left out 2 results" in said[-1]) == (len(kept) == 2)
    assert rows["val_loss"].tolist() == kept
    assert rows["config/lr"].tolist() == [0.5 if loss > 1 else 0.08 for loss in kept]


def test_a_store_that_cannot_append_gets_every_row(tmp_path):
    bucket = pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem())
    writer = HistoryWriter(bucket, "sweep/trial", "a", {})
    for iteration in range(120):
        writer.add_result({"trial_id": "a", "training_iteration": iteration})
    assert load_experiment("sweep", bucket).history["training_iteration"].tolist() == list(
        range(120)
    )


def test_another_trainables_results_load_too(tmp_path):
    (tmp_path / "trial").mkdir()
    rows = [
        {"trial_id": "x", "training_iteration": n, "score": n, "config": {"a": n // 2}}
        for n in (1, 2, 3)
    ]
    (tmp_path / "trial" / "result.json").write_text("".join(json.dumps(row) + "\n" for row in rows))
    assert load_experiment(tmp_path).history["config/a"].tolist() == [0, 1, 1]


def test_history_format_1_still_opens():
    """Written by a real sweep under PBT. It must never be written again."""
    experiment = load_experiment(ROOT / "tests" / "data" / "experiment_format_1")
    assert experiment.trials["status"].tolist() == ["TERMINATED"] * 2
    assert experiment.lineage(experiment.trials["trial_id"][0])["trial_id"].nunique() == 2
    inputs, target = toys.regression_data({})[1].tensors
    loss = torch.nn.functional.mse_loss(experiment.best_model(toys.mlp)(inputs), target).item()
    assert loss == pytest.approx(experiment.history["val_loss"].min())


def test_history_format_2_still_opens():
    """Written by a real sweep. It must never be written again."""
    experiment = load_experiment(ROOT / "tests" / "data" / "experiment_format_2")
    with pytest.warns(UserWarning, match=r"\['folder'\] as text"):
        best = experiment.best_config()
    assert repr(best.pop("prior")) == "array([0, 1, 2], dtype=int8)"
    assert best["net"].depth == 2
    others = {"weights": {2: 5.0}, "tags": {"a"}, "net": {"depth": 2}, "folder": "data"}
    assert best == {"lr": 1e-5, **others}  # The sweep's mode was "max".


def test_bad_questions(pbt, tmp_path):
    with pytest.raises(SettingsError, match=r"Unknown metric 'los'.*val_loss, val_accuracy"):
        load_experiment(pbt).best_config("los")
    with pytest.raises(SettingsError, match="Give 'min' or 'max'"):
        load_experiment(pbt).best_config("late")
    with pytest.raises(TuneSGDError, match=r"not a Tune experiment\. Did you mean .*été 2026"):
        load_experiment(tmp_path)
    file = pbt / "trial_a" / "tune_sgd_history.jsonl"
    file.write_text(file.read_text().replace('"format": 2', '"format": 3'))
    with pytest.raises(TuneSGDError, match="Upgrade"):
        load_experiment(pbt)


def test_loading_needs_no_ray_torch_or_pickle():
    check = (
        "import sys, tune_sgd; from tune_sgd.analysis import report\n"
        "sys.addaudithook(lambda event, _: event == 'pickle.find_class' and sys.exit(1))\n"
        "tune_sgd.load_experiment('tests/data/experiment_format_1').best_config()\n"
        "assert not {'ray', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", check], cwd=ROOT, check=True)


def hparams_of(events):
    content = events.PluginTagToContent(metadata.PLUGIN_NAME)[metadata.SESSION_START_INFO_TAG]
    values = plugin_data_pb2.HParamsPluginData.FromString(content).session_start_info.hparams
    return {name: getattr(value, value.WhichOneof("kind")) for name, value in values.items()}


def test_a_real_sweep_with_exploits_a_retry_and_the_loggers(small_ray, tmp_path):
    faults = with_faults(tmp_path, ("train", 22, 0, "raise"))
    reported = []

    class Late(faults.pop("training_operator_cls")):
        def validate(self, iterator, info):
            return super().validate(iterator, info) | ({"late": 1} if self.epoch > 1 else {})

    class Listener(tune.Callback):
        def on_trial_result(self, result, **_):
            reported.append((result["trial_id"], result["training_iteration"], result["lr"]))

    pbt = PopulationBasedTraining(
        perturbation_interval=2,
        hyperparam_mutations={"lr": tune.loguniform(0.01, 0.05)},
        synch=True,
    )
    results = sweeps.fit(
        sweeps.trainable(
            num_workers=0, resources_per_worker={"CPU": 2}, training_operator_cls=Late, **faults
        ),
        tmp_path / "a place é",
        6,
        {"lr": tune.grid_search([1e30, 0.02, 0.002]), "shape": {"kernel": (3, 3)}, "width": 5},
        {
            "callbacks": [*loggers(), Listener()],
            "checkpoint_config": tune.CheckpointConfig(checkpoint_frequency=1),
            "failure_config": tune.FailureConfig(max_failures=1),
        },
        scheduler=pbt,
        metric="val_loss",
        mode="min",
    )
    assert fired(tmp_path) == 1
    experiment = load_experiment(results)
    history = experiment.history
    pd.testing.assert_frame_equal(load_experiment(results._experiment_analysis).history, history)
    columns = ["trial_id", "training_iteration", "config/lr"]
    assert list(history[columns].itertuples(index=False)) == sorted(
        reported, key=lambda row: row[0]
    )

    inputs, target = toys.regression_data({})[1].tensors
    loss = torch.nn.functional.mse_loss(experiment.best_model(toys.mlp)(inputs), target).item()
    assert loss == pytest.approx(history["val_loss"].min())
    wild = history.loc[history["diverged"], "trial_id"].iloc[0]
    lineage = experiment.lineage(wild)
    assert lineage["training_iteration"].tolist() == [1, 2, 3, 4, 5, 6]
    assert lineage["trial_id"][0] != wild
    assert not lineage["diverged"].any()

    for result in results:
        own = history[history["trial_id"] == result.metrics["trial_id"]]
        table = pd.read_csv(f"{result.path}/progress.csv")
        assert table["lr"].tolist() == pytest.approx(own["lr"].tolist())
        assert table["val_late"].sum() == own["val_late"].sum() > 0
        events = EventAccumulator(result.path, purge_orphaned_data=False).Reload()
        for column in ("val_loss", "config/lr"):
            values = [event.value for event in events.Scalars(f"ray/tune/{column}")]
            assert values == pytest.approx(own[column].dropna().tolist())
        assert hparams_of(events) == {
            "lr": result.config["lr"],
            "shape/kernel": "(3, 3)",
            "width": 5,
        }
        again = tune.Result.from_path(result.path)
        assert len(again.metrics_dataframe) == len(own)
        assert again.best_checkpoints[-1][1]["val_loss"] == result.metrics["val_loss"]


def test_the_loggers_go_on_from_storage_after_a_restore(tmp_path):
    class Trial(tune.experiment.Trial):
        path, local_path, config = str(tmp_path / "stored"), str(tmp_path / "staging"), {}

        def __init__(self):
            self.storage = StorageContext(str(tmp_path), "sweep", trial_dir_name="trial")

        def init_local_path(self):
            (tmp_path / "staging").mkdir(exist_ok=True)

    (tmp_path / "stored").mkdir()
    (tmp_path / "stored" / "progress.csv").write_text("a,b\n1,2\n3,")
    (tmp_path / "stored" / "result.json").write_text('{"a": 1, "b": 2}\n{"a": 3, ')
    for logger in loggers()[:2]:
        logger.log_trial_result(0, Trial(), {"c": "x,\ny", "b": 5, "a": 4})
    for frame in (
        pd.read_csv(tmp_path / "staging" / "progress.csv"),
        pd.read_json(tmp_path / "staging" / "result.json", lines=True),
    ):
        assert frame.fillna("").values.tolist() == [[1, 2, ""], [4, 5, "x,\ny"]]


def test_an_earlier_sweep_of_the_same_name_is_left_out(tmp_path):
    first, second = Sweep(tmp_path), Sweep(tmp_path)
    first.attempt("old", {"lr": 1}, [0.1], saves=[1])
    (snapshot,) = first.snapshot().glob("experiment_state*")
    snapshot.rename(tmp_path / "experiment_state-2025-01-01_00-00-00.json")
    second.attempt("new", {"lr": 2}, [0.5, 0.7], saves=[1, 2])
    second.snapshot()
    with pytest.warns(UserWarning, match="Left out 1 trials of earlier sweeps"):
        assert load_experiment(tmp_path).best_config() == {"lr": 2}

    trial = types.SimpleNamespace(path=str(tmp_path / "trial_new"), storage=None)
    analysis = types.SimpleNamespace(experiment_path=tmp_path, trials=[trial], default_mode="max")
    assert load_experiment(analysis).best_checkpoint() == tmp_path / "trial_new/checkpoint_000001"


def test_objects_in_a_config_are_told_apart_and_never_dropped_in_silence(tmp_path):
    sweep = Sweep(tmp_path)
    for loss, (act, clip) in enumerate([(torch.nn.GELU, None), (torch.nn.ReLU, 1.0)]):
        config = {"act": act, "clip": clip, "data": tmp_path, "fixed": functools.partial(lambda: 0)}
        sweep.attempt(f"t{loss}", config, [loss], saves=[1], error=0.5, neg_loss=-loss)
    experiment = load_experiment(sweep.snapshot())
    with pytest.warns(UserWarning, match="also has {'act': 'GELU'}"):
        assert experiment.best_config() == {"clip": None, "data": str(tmp_path)}
    assert (
        experiment.trials[["error", "error_metric"]].isna().values.tolist() == [[True, False]] * 2
    )
    panels = {
        a.get_xlabel(): [t.get_text() for t in a.get_xticklabels()]
        for a in experiment.plot_hyperparameters().axes
    }
    assert panels == {"act": ["GELU", "ReLU"], "clip": ["1.0", "None"]}
    with pytest.raises(SettingsError, match="Give 'min' or 'max'"):
        experiment.best_config("neg_loss")

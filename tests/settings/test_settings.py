import subprocess
import sys
import threading

import numpy as np
import pytest
import ray
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests import toys
from tune_sgd import PyTorchTrainer, SettingsError, TrainingOperator
from tune_sgd.runners.operator.settings import OperatorSettings
from tune_sgd.settings.sources import SettingsSource, misspelt_settings, resolve

RUNNER = "tune_sgd.runners.operator.runner"
CREATORS = {"model_creator": toys.mlp, "data_creator": toys.regression_data}


def of_trial(config, /, **bound):
    keywords = SettingsSource.from_keywords(OperatorSettings, {**CREATORS, **bound})
    trial = SettingsSource.from_trial_config(OperatorSettings, config)
    return resolve(OperatorSettings, keywords, trial, default_seed=1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_creator": None}, "model_creator is missing"),
        ({"data_creator": None}, "data_creator is missing"),
        ({"num_worker": 2}, "num_worker=2 is not a setting.*Did you mean num_workers"),
        ({"lr": 0.1}, r"lr=0.1 is not a setting.*config=\{'lr'"),
        ({"num_workers": -1}, "num_workers=-1 .* 0 or more"),
        ({"num_workers": True}, "num_workers=True"),
        ({"batch_size": 6.5}, "batch_size=6.5 .* whole number"),
        ({"batch_size": "8"}, "batch_size='8'"),
        ({"config": {"batch_size": 0}}, "batch_size=0"),
        ({"use_gpu": "yes"}, "use_gpu='yes' .* True or False"),
        ({"precision": "int8"}, "precision='int8' .* 'bf16'"),
        ({"timeout_s": float("nan")}, "timeout_s=nan"),
        ({"config": [1]}, r"config=\[1\] .* dict"),
        ({"data_keys": "crop"}, "data_keys='crop' .* tuple"),
        ({"model_creator": torch.nn.Linear(1, 1)}, "model_creator=Linear.* not the object"),
        ({"loss_creator": torch.nn.MSELoss()}, "loss_creator=MSELoss.* not the object"),
        ({"model_creator": lambda: None}, r"model_creator\(config\)"),
        ({"optimizer_creator": lambda config: None}, r"optimizer_creator\(model, config\)"),
        ({"training_operator_cls": TrainingOperator()}, "subclass"),
        ({"dataloader_config": {"batch_size": 4}}, "batch_size setting"),
        ({"dataloader_config": {"shufle": True}}, "shufle"),
        ({"num_workers": 2, "num_replicas": 3}, "num_replicas=3 contradicts num_workers=2"),
        ({"use_fp16": True, "precision": "bf16"}, "use_fp16=True contradicts"),
        ({"resources_per_worker": {"cpu": 2}}, "Ray's names"),
        ({"resources_per_worker": {"CPU": 0}}, "reserves nothing"),
        ({"resources_per_worker": {"GPU": 2}}, "more than one GPU"),
        ({"resources_per_worker": {"GPU": 1}, "use_gpu": False}, "contradicts"),
        ({"backend": "nccl"}, "use_gpu=True"),
        ({"backend": "shm", "use_gpu": True}, "for CPU replicas"),
        ({"num_workers": 2, "min_workers": 3}, "min_workers=3 is above"),
        ({"steps_per_iteration": 5}, "trials only"),
        ({"config": {"lock": threading.Lock()}}, "lock in config cannot be pickled"),
    ],
)
def test_bad_settings_are_refused_before_ray_starts(settings, message, monkeypatch):
    monkeypatch.setattr(ray, "is_initialized", lambda: pytest.fail("Ray was reached"))
    with pytest.raises(SettingsError, match=message) as raised:
        PyTorchTrainer(**{**CREATORS, **settings})
    assert isinstance(raised.value, ValueError)


@given(st.integers(1, 2**20), st.sampled_from([int, float, np.int64, np.float32, np.array]))
def test_numbers_from_searchers_count_as_plain(number, kind):
    spec = of_trial({"batch_size": kind(number), "lr": np.float64(0.5)})
    assert spec.load_config() == {"lr": 0.5, "batch_size": number}
    assert [type(value) for value in spec.load_config().values()] == [float, int]


def test_later_sources_win_key_by_key():
    settings = of_trial(
        {"config": {"b": 2, "precision": "mine"}, "c": 3, "num_replicas": 3, "max_grad_norm": None},
        config={"a": 1, "b": 1, "c": 1, "batch_size": 8},
        num_workers=2,
        max_grad_norm=1.0,
    )
    expected = {"a": 1, "b": 2, "c": 3, "precision": "mine", "batch_size": 8}
    assert settings.load_config() == expected
    assert settings.pool.num_workers == 3
    assert (settings.settings.precision, settings.settings.max_grad_norm) == ("fp32", None)
    assert of_trial({"config": {"batch_size": 4}}, batch_size=8).settings.batch_size == 4
    assert of_trial({"tune_sgd": {"strategy": "simple"}}).load_config() == {}
    assert of_trial({"use_fp16": False}, use_fp16=True).settings.precision == "fp32"
    assert of_trial({"use_fp16": False}, precision="bf16").settings.precision == "bf16"
    assert of_trial({"use_fp16": True}).settings.precision == "fp16"


@pytest.mark.parametrize("key", ["lr", "batch_size"])
def test_a_conflict_within_one_config_is_an_error(key):
    assert of_trial({key: 2, "config": {key: 2}}).load_config() == {key: 2}
    with pytest.raises(SettingsError, match=f"{key}=2, and {key}=3"):
        of_trial({key: 2, "config": {key: 3}})


def test_only_near_misses_look_misspelt():
    config = dict.fromkeys(["num_worker", "batchsize", "lr", "num_layers", "optimizer", "seed"])
    assert misspelt_settings(OperatorSettings, config) == {
        "num_worker": "num_workers",
        "batchsize": "batch_size",
    }


@pytest.mark.parametrize(
    ("code", "absent"),
    [
        ("import tune_sgd", "torch ray pandas numpy"),
        ("from tune_sgd import PyTorchTrainable, PyTorchTrainer", "torch"),
        (f"import tune_sgd.pool.launchers.ray_actors, {RUNNER}", "ray.tune pandas"),
        (f"import tests.process_launcher, tune_sgd.trainer, {RUNNER}", "ray"),
    ],
)
def test_imports_stay_light(code, absent):
    check = f"import sys; {code}; print([m for m in {absent.split()} if m in sys.modules])"
    assert subprocess.check_output([sys.executable, "-c", check], text=True).strip() == "[]"


def test_importing_has_no_side_effects():
    check = (
        "import logging, os; before = dict(os.environ); import tune_sgd\n"
        "assert before == dict(os.environ) and not logging.root.handlers"
    )
    subprocess.check_call([sys.executable, "-c", check])

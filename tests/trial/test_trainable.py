import json
import os
import random
import sys
import tempfile
import types
from pathlib import Path

import numpy as np
import pytest
import ray
import torch
from ray import tune
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests import toys
from tests.toys import PLAIN, REGRESSION, assert_close, plain_training
from tests.trial import sweeps
from tune_sgd import CheckpointError, PyTorchTrainable, PyTorchTrainer, TrainingOperator, load_model
from tune_sgd.patches.cluster import may_autoscale


class Whereabouts(TrainingOperator):
    def validate(self, iterator, info):
        resources = ray.get_runtime_context().worker.core_worker.resource_ids()
        bundle = next(name.split("_")[2] for name in resources if name.count("_") == 3)
        place = {f"pid_{self.world_rank}": str(os.getpid()), f"bundle_{self.world_rank}": bundle}
        return super().validate(iterator, info) | place | {"port": os.environ["MASTER_PORT"]}


@pytest.mark.parametrize(
    ("config", "bundles"),
    [
        ({"num_workers": 4, "use_gpu": True}, [{"CPU": 1}] + [{"CPU": 1, "GPU": 1}] * 4),
        ({}, [{"CPU": 1}, {"CPU": 1}]),
        ({"num_replicas": 2.0, "coordinator_cpus": 0}, [{"CPU": 1}] * 2),
        ({"resources_per_worker": {"CPU": 4, "GPU": 0.5}}, [{"CPU": 1}, {"CPU": 4, "GPU": 0.5}]),
        ({"num_workers": 0, "coordinator_cpus": 3}, [{"CPU": 3}]),
        ({"num_workers": 0, "use_gpu": True}, [{"CPU": 1, "GPU": 1}]),
    ],
)
def test_the_request_with_ray_down(config, bundles):
    request = PyTorchTrainable.default_resource_request(config | {"placement_strategy": "SPREAD"})
    assert request.bundles == bundles
    assert request.strategy == ("PACK" if config.get("num_workers") == 0 else "SPREAD")
    assert not ray.is_initialized()


def test_a_misspelt_setting_gets_a_warning():
    with pytest.warns(UserWarning, match="'num_worker' is taken for a hyper.*'num_workers'"):
        PyTorchTrainable.default_resource_request({"num_worker": 2})


def test_bound_trainables_have_stable_and_distinct_names():
    def name(**settings):
        return sweeps.trainable(**settings).__name__

    def wide(width):
        return lambda config: toys.mlp({"width": width})

    assert name(model_creator=wide(1)) == name(model_creator=wide(1)) != name(model_creator=wide(2))
    assert name(config={"a": 1}) == name(config={"a": 1}, num_workers=3)
    assert len({name(), name(config={"a": 1}), name(model_creator=toys.classifier)}) == 3


def test_a_trainable_built_by_hand(big_ray, tmp_path):
    trainable = PyTorchTrainable(REGRESSION | PLAIN | {"lr": 0.1})
    trainable.train()
    saved = trainable.save(str(tmp_path))
    assert trainable.reset(REGRESSION | PLAIN | {"lr": 0.01})
    trainable.restore(saved)
    result = trainable.train()
    trainable.stop()
    assert (result["training_iteration"], result["epoch"], result["lr"]) == (2, 2, 0.01)


def test_a_sweep_with_everything_in_its_config(big_ray, tmp_path):
    config = REGRESSION | PLAIN | {"num_workers": 2, "training_operator_cls": Whereabouts}
    config["lr"] = tune.grid_search([0.05, 0.01])
    analysis = sweeps.run(
        PyTorchTrainable,
        tmp_path,
        3,
        config=config,
        checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=True),
    )

    assert sweeps.errors(analysis) == [None, None]
    assert len({trial.last_result["val_port"] for trial in analysis.trials}) == 2
    inputs, target = toys.regression_data({})[1].tensors
    for trial in analysis.trials:
        models = [plain_training(epochs=n, config={"lr": trial.config["lr"]}) for n in (1, 2, 3)]
        expected = [torch.nn.functional.mse_loss(m(inputs), target).item() for m in models]
        frame = analysis.trial_dataframes[trial.trial_id]
        assert frame["val_loss"].tolist() == pytest.approx(expected, abs=1e-5)
        assert frame[["val_bundle_0", "val_bundle_1"]].values.tolist() == [["1", "2"]] * 3
        events = EventAccumulator(trial.path).Reload().Scalars("ray/tune/val_loss")
        assert [event.step for event in events] == [1, 2, 3]
        assert [event.value for event in events] == pytest.approx(expected, abs=1e-5)
        assert_close(toys.flat(load_model(trial.checkpoint, toys.mlp)), models[-1])


@pytest.mark.slow
def test_warm_trials_equal_fresh_ones_and_keep_their_creators_out_of_the_results(
    unforked_ray, tmp_path
):
    template = toys.initial(config={"dropout": 0.2})
    ballast = np.random.default_rng(0).random(500_000)
    log = tmp_path / "log"

    def note(event):
        with open(log, "a") as file:
            file.write(event + "\n")

    def model_creator(config):
        # A captured module, and global state: a careless trial would leave both changed.
        assert not torch.are_deterministic_algorithms_enabled()
        torch.use_deterministic_algorithms(True)
        template[0].bias.data += random.random() + np.random.rand() + ballast[0]
        return template

    def data_creator(config):
        note(f"data {config['count']}")
        return toys.points(config["count"]), toys.points(7)

    class Coordinator(
        sweeps.trainable(
            model_creator=model_creator,
            data_creator=data_creator,
            data_keys=["count"],
            initialization_hook=lambda: note("hook"),
            training_operator_cls=Whereabouts,
            num_workers=2,
            coordinator_cpus=0,
            steps_per_iteration=3,
            validation_steps=1,
            batch_size=5,
            seed=None,
        )
    ):
        def step(self):
            return super().step() | {"coordinator_has_torch": "torch" in sys.modules}

    configs = [(1, 20), (2, 20), (None, 20), (None, 30), (1, 20)]
    points = [{"seed": seed, "count": count} for seed, count in configs]
    search = tune.search.BasicVariantGenerator(points_to_evaluate=points, max_concurrent=1)
    space = {"seed": tune.choice([1, 2, None]), "count": tune.choice([20, 30])}
    results = sweeps.fit(Coordinator, tmp_path, 2, space, search_alg=search, num_samples=5)

    rows = [result.metrics for result in results]
    assert not results.errors
    assert len({(row["val_pid_0"], row["val_pid_1"], row["val_port"]) for row in rows}) == 1
    assert toys.scores(rows[0]) == toys.scores(rows[4]) != toys.scores(rows[1])
    assert len({row["seed"] for row in rows}) == 4
    assert [(row["global_step"], row["val_samples"]) for row in rows] == [(6, 5)] * 5
    assert (rows[0]["val_bundle_0"], rows[0]["val_bundle_1"]) == ("0", "1")
    assert not any(row["coordinator_has_torch"] for row in rows)
    assert log.read_text().split("\n")[:-1] == [
        event for event in ("hook", "data 20", "data 30", "data 20") for _ in range(2)
    ]
    first_line = Path(results[0].path, "result.json").read_text().splitlines()[0]
    assert json.loads(first_line)["config"] == {"seed": 1, "count": 20}
    assert max(file.stat().st_size for file in tmp_path.rglob("*")) < ballast.nbytes / 10


def test_trials_that_cannot_run_fail_alone(small_ray, tmp_path):
    settings = [{"num_workers": 2}, {"use_gpu": True}, {"batch_size": -1}, {"num_workers": 0}]
    analysis = sweeps.run(
        sweeps.trainable(), tmp_path, 1, config={"tune_sgd": tune.grid_search(settings)}
    )
    too_many, no_gpu, negative, fine = sweeps.errors(analysis)
    assert "needs 3 CPUs (1 coordinator + 2 for workers), but this Ray has 2" in too_many
    assert "coordinator_cpus=0" in too_many
    assert "needs 1 GPU, but this Ray has 0. Set use_gpu=False" in no_gpu
    assert "SettingsError: batch_size=-1" in negative
    assert fine is None
    assert analysis.trials[3].last_result["train_samples"] == 103


@pytest.mark.parametrize("resources", [{"cpu": 2}, tune.PlacementGroupFactory([{}, {"CPU": 1}])])
def test_a_reservation_that_is_too_small(small_ray, tmp_path, resources):
    small = tune.with_resources(sweeps.trainable(num_workers=2), resources)
    (error,) = sweeps.errors(sweeps.run(small, tmp_path, 1))
    assert "needs 2 bundles" in error
    assert "Remove tune.with_resources" in error


def test_a_subclass_and_with_parameters_hold_on_a_reused_actor(small_ray, tmp_path):
    bound = sweeps.trainable(data_creator=lambda config: config["data"], num_workers=0)

    class Logarithmic(bound):
        def setup(self, config, **parameters):
            super().setup({"lr": 10 ** config["log_lr"]}, **parameters)

    trainable = tune.with_parameters(Logarithmic, data=toys.points(9), max_workers="my own")
    config = {"log_lr": tune.grid_search([-1, -3])}
    rows = sweeps.run(
        trainable, tmp_path, 1, config=config, max_concurrent_trials=1
    ).results.values()
    assert [(row["lr"], row["train_samples"]) for row in rows] == [(0.1, 9), (0.001, 9)]
    assert len({row["pid"] for row in rows}) == 1


@pytest.mark.slow
def test_a_cluster_that_may_autoscale_is_waited_for(start_ray, monkeypatch, caplog):
    # An autoscaler starts each node with its type in this variable.
    monkeypatch.setenv("RAY_NODE_TYPE_NAME", "head-group")
    start_ray({"num_cpus": 1})
    assert may_autoscale()
    with pytest.warns(UserWarning, match="wait for the cluster to grow: num_workers=2 needs 3"):
        request = PyTorchTrainable.default_resource_request({"num_workers": 2})
    assert request.required_resources == {"CPU": 3}
    with pytest.raises(Exception, match="No room"):
        PyTorchTrainer(**REGRESSION, num_workers=2, start_timeout_s=1)
    assert "Waiting for the cluster to grow: num_workers=2 needs 2 CPUs" in caplog.text
    start_ray(None)


def test_a_full_temporary_folder_is_named_with_its_variable(tmp_path):
    class Full(sweeps.trainable(num_workers=0)):
        def _live_session(self):
            return types.SimpleNamespace(save=self.fail)

        def fail(self, path, durable):
            raise CheckpointError(f"Cannot write {path}: No space left on device.")

    with pytest.raises(CheckpointError, match=r"No space left.*set TMPDIR"):
        Full.__new__(Full).save_checkpoint(tempfile.gettempdir())

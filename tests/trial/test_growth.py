"""max_workers on a real Ray, with a model whose forward pass sleeps by its samples."""

import collections
import os
import signal
import subprocess
import sys
import time
from unittest import mock

import pytest
import ray
from ray import tune
from ray.tune.schedulers import FIFOScheduler
from torch import nn

from tests import toys
from tests.conftest import ROOT, wait_until
from tests.trial import sweeps
from tune_sgd import PopulationBasedTraining, load_experiment, sweep
from tune_sgd.patches.cluster import cluster_status
from tune_sgd.pool import idle
from tune_sgd.pool.launchers.ray_actors import RayLauncher
from tune_sgd.settings.groups import PoolSettings

pytestmark = pytest.mark.slow

#: A test fails if what it waits for takes more iterations.
MOST = 120


class Sleeping(nn.Dropout):
    def forward(self, inputs):
        time.sleep(0.02 * len(inputs) * self.training)
        return super().forward(inputs)


def model(config):
    return nn.Sequential(toys.batch_norm_mlp(config), Sleeping(0.1))


SETTINGS = {"model_creator": model, "batch_size": 16, "steps_per_iteration": 1}
# big_ray has room for 4 such workers.
SETTINGS |= {"resources_per_worker": {"CPU": 2}, "max_workers": 4, "virtual_workers": 4}


def trainable(**settings):
    return sweeps.trainable(**SETTINGS | {"coordinator_cpus": 0} | settings)


def borrowed():
    actors = ray.util.list_named_actors(all_namespaces=True)
    return sum(each["name"].startswith(idle._NAME) for each in actors)


def all_is_free():
    return ray.available_resources().get("CPU") == 9 and not borrowed()


def until(step, workers):
    rows = [step()]
    while rows[-1]["num_workers"] != workers:
        assert len(rows) < MOST
        rows.append(step())
    return rows


@pytest.mark.parametrize(
    ("free", "own", "others", "share"),
    [(6, 0, [0], 3), (3, 3, [0], 0), (1, 0, [0, 1, 2], 1), (1, 1, [1], 1), (7, 0, [], 7)],
)
def test_idle_workers_are_shared_equally_and_none_is_left_over(free, own, others, share):
    assert idle.fair_share(free, own, others) == share


def test_workers_go_back_within_one_iteration_of_a_request(big_ray):
    trial = trainable()({})
    try:
        until(trial.train, workers=4)
        group = ray.util.placement_group([{"CPU": 6}])
        try:
            assert trial.train()["num_workers"] == 1
            assert group.wait(30)
        finally:
            ray.util.remove_placement_group(group)
        until(trial.train, workers=4)
        task = ray.remote(num_cpus=4)(lambda: True).remote()
        until(trial.train, workers=1)
        assert ray.get(task, timeout=30)
    finally:
        trial.stop()


def test_a_replica_that_finds_its_place_taken_is_hidden_from_the_autoscaler(big_ray):
    launcher = RayLauncher(PoolSettings(resources_per_worker={"CPU": 5}))
    assert wait_until(lambda: launcher.may_borrow(0, "PACK", 60, settle=True) == 1)
    group = ray.util.placement_group([{"CPU": 9}])
    assert group.wait(30)
    handle = launcher.borrow(1)
    # Sent later, so once the autoscaler sees this one it has had the chance to see the replica.
    task = ray.remote(num_cpus=3)(lambda: True).remote()
    try:
        (demand,) = wait_until(lambda: cluster_status().resource_demands.ray_task_actor_demand)
        assert [each.bundle for each in demand.bundles_by_count] == [{"CPU": 3}]
        assert not launcher.wait([handle.placed], 1, 0)
    finally:
        handle.kill()
        ray.cancel(task)
        ray.util.remove_placement_group(group)


def test_two_trials_share_the_idle_workers_and_score_as_on_four(big_ray, tmp_path, trainer):
    sizes = {}

    def stop(trial_id, result):
        sizes[trial_id] = result["num_workers"]
        return [*sizes.values()] == [2, 2] or result["training_iteration"] == MOST

    config = {"lr": tune.grid_search([0.01, 0.02])}
    analysis = sweeps.run(trainable(), tmp_path, config=config, stop=stop)
    assert [*sizes.values()] == [2, 2]
    rows = load_experiment(analysis).history.query("lr == 0.01")
    assert rows["num_workers"].unique().tolist() == [1, 2]
    plain = trainer(
        4, model_creator=model, batch_size=16, config={"lr": 0.01}, sync_batch_norm=False
    )
    losses = [(plain.train(1), plain.validate())[1]["val_loss"] for _ in range(len(rows))]
    assert rows["val_loss"].tolist() == pytest.approx(losses, abs=1e-4)


class PausesTheFirstToGrow(FIFOScheduler):
    """Ends the sweep once the other trial has all the workers that are left."""

    keeps_replicas_warm = True

    def __init__(self):
        super().__init__()
        self.paused, self.sizes = None, []

    def on_trial_result(self, controller, trial, result):
        if self.paused is None and result["num_workers"] > 1:
            self.paused = trial
            return self.PAUSE
        self.sizes.append(result["num_workers"])
        if result["num_workers"] == 3 or len(self.sizes) > 2 * MOST:
            controller.request_stop_experiment()
        return self.CONTINUE

    def choose_trial_to_run(self, controller):
        return None if self.paused else super().choose_trial_to_run(controller)


def test_a_paused_trial_whose_actor_stays_warm_gives_back(big_ray, tmp_path):
    scheduler = PausesTheFirstToGrow()
    sweeps.run(trainable(virtual_workers=None), tmp_path, num_samples=2, scheduler=scheduler)
    assert scheduler.sizes[-1] == 3


@pytest.mark.release
def test_pbt_under_tuner(big_ray, tmp_path):
    mutations = {"lr": tune.uniform(0.001, 0.05)}
    pbt = PopulationBasedTraining(
        "training_iteration", "val_loss", "min", 10, hyperparam_mutations=mutations, synch=True
    )
    grid = sweeps.fit(trainable(), tmp_path, 40, mutations, scheduler=pbt, num_samples=2)
    rows = load_experiment(grid).history
    assert not grid.errors
    assert rows["lr"].nunique() > 2
    assert rows["num_workers"].max() > 1
    assert (rows["global_step"] == rows["training_iteration"]).all()


@pytest.mark.release
def test_under_sweep_and_asha_no_trial_grows_while_others_wait(big_ray, tmp_path):
    asha = tune.schedulers.ASHAScheduler(
        metric="val_loss", mode="min", max_t=60, grace_period=5, reduction_factor=8
    )
    # Without a score to beat, the poor trials would pass if they reached the rung first.
    earlier = mock.Mock(trial_id="earlier")
    asha.on_trial_add(None, earlier)
    asha.on_trial_result(None, earlier, {"training_iteration": 5, "val_loss": 1.0})
    space = {"lr": tune.grid_search([0.02, *[1e-5] * 7])}
    options = {"path": tmp_path, "metric": "val_loss", "scheduler": asha, "progress": False}
    rows = sweep(trainable(), space, **options).history
    last_start = rows.groupby("trial_id")["timestamp"].min().max()
    assert collections.Counter(rows["training_iteration"])[1] == 8
    assert rows.query("num_workers > 1")["timestamp"].min() >= last_start
    assert "Workers" in (tmp_path / "report.html").read_text()


def test_nothing_borrowed_outlives_a_killed_coordinator(big_ray, tmp_path):
    class Kills(tune.Callback):
        freed = None

        def on_trial_result(self, result, **_):
            if self.freed is None and result["num_workers"] == 4:
                assert borrowed() == 3
                os.kill(result["pid"], signal.SIGKILL)
                # Tune is held up here, so the driver lives and has removed nothing.
                self.freed = wait_until(lambda: ray.available_resources().get("CPU") == 7)

    sweeps.run(trainable(), tmp_path, MOST, callbacks=[kills := Kills()])
    assert kills.freed
    assert wait_until(all_is_free)


DRIVER = """
import sys, ray
from tests.trial import sweeps, test_growth
ray.init(address=sys.argv[1])
sweeps.run(test_growth.trainable(max_workers=2), sys.argv[2])
"""


@pytest.mark.release
def test_nothing_borrowed_outlives_a_killed_driver(big_ray, tmp_path):
    command = [sys.executable, "-c", DRIVER, ray.get_runtime_context().gcs_address, tmp_path]
    with subprocess.Popen(command, cwd=ROOT) as driver:
        try:
            assert wait_until(lambda: ray.available_resources().get("CPU") == 5 and borrowed(), 150)
        finally:
            driver.kill()
    assert wait_until(all_is_free, 90)

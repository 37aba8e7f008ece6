"""Several Ray nodes on this machine."""

import contextlib
import os
import signal

import pyarrow.fs
import pytest
import ray
from ray import tune
from ray.cluster_utils import Cluster

from tests import toys
from tests.conftest import wait_until
from tests.toys import PLAIN, REGRESSION, assert_close, plain_training
from tests.trial import sweeps
from tune_sgd import PyTorchTrainer, TrainingOperator, load_model

#: Lets Ray declare a silent node dead after seconds, not a minute.
QUICK_CHECKS = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 4,
}
WORKER = {"CPU": 1, "worker": 1}


@pytest.fixture(scope="module")
def cluster(no_ray):
    head = {"num_cpus": 1, "include_dashboard": False, "_system_config": QUICK_CHECKS}
    cluster = Cluster(initialize_head=True, head_node_args=head, shutdown_at_exit=False)
    cluster.workers = [cluster.add_node(num_cpus=1, resources={"worker": 1}) for _ in range(2)]
    ray.init(address=cluster.address)
    yield cluster
    ray.shutdown()
    cluster.shutdown()


def node_id():
    return ray.get_runtime_context().get_node_id()


def refuse_paths():
    """These nodes share a disk, which would hide a path that is passed between them."""
    from tune_sgd.checkpoint import file as checkpoint

    read, write = checkpoint.read, checkpoint.write
    checkpoint.read = lambda source: read(source) if isinstance(source, bytes) else 1 / 0
    checkpoint.write = lambda state, file: 1 / 0 if isinstance(file, str) else write(state, file)


class Located(TrainingOperator):
    def validate(self, iterator, info):
        return super().validate(iterator, info) | {f"node_{self.world_rank}": node_id()}


@pytest.mark.release
def test_a_trial_spread_over_nodes_with_storage_that_is_not_local(cluster, tmp_path):
    class Coordinator(
        sweeps.trainable(
            num_workers=2,
            resources_per_worker=WORKER,
            strategy="ps",
            initialization_hook=refuse_paths,
            training_operator_cls=Located,
            **PLAIN,
        )
    ):
        def step(self):
            return super().step() | {"node": node_id()}

    class Pausing(tune.schedulers.FIFOScheduler):
        def on_trial_result(self, tune_controller, trial, result):
            return self.PAUSE

    remote = pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem())
    analysis = sweeps.run(Coordinator, "bucket", 2, storage_filesystem=remote, scheduler=Pausing())
    assert sweeps.errors(analysis) == [None]
    (trial,) = analysis.trials
    row = trial.last_result
    assert len({row["node"], row["val_node_0"], row["val_node_1"]}) == 3
    assert (row["backend"], row["iterations_since_restore"]) == ("gloo", 1)
    assert_close(toys.flat(load_model(trial.checkpoint, toys.mlp)), plain_training(epochs=2))


@pytest.mark.release
def test_a_pool_shrinks_with_a_lost_node_and_grows_back(cluster, tmp_path, monkeypatch):
    # Long enough for Ray to give up on the node, and on the replacement that it sent there.
    monkeypatch.setattr("tune_sgd.pool.pool.ROOM_WAIT_S", 4)
    settings = {"resources_per_worker": WORKER, "initialization_hook": refuse_paths}
    with PyTorchTrainer(
        **REGRESSION, **PLAIN, **settings, num_workers=2, min_workers=1, max_retries=1
    ) as run:
        run.train(5)
        nodes, pids = run.apply_all_workers(node_id), run.apply_all_workers(os.getpid)
        first = next(node for node in cluster.workers if node.node_id == nodes[0])
        cluster.remove_node(first, allow_graceful=False)
        # A real machine takes its processes with it. Here they would linger for a moment.
        with contextlib.suppress(ProcessLookupError):
            os.kill(pids[0], signal.SIGKILL)

        result = run.train(5)
        assert (result["num_workers"], result["batch_size"], result["restarts"]) == (1, 6, 1)
        assert run.apply_all_workers(os.getpid) == pids[1:]

        cluster.add_node(num_cpus=1, resources={"worker": 1})
        assert wait_until(lambda: len(run.apply_all_workers(node_id)) == 2)
        run.restore(run.save(tmp_path / "run.pt"))
        assert run.train()["num_workers"] == 2
        assert_close(run, plain_training())

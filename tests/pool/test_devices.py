import os
import pickle
import time
from pathlib import Path

import pytest
import ray
from hypothesis import given
from hypothesis import strategies as st
from ray import tune

from tests import toys
from tests.trial import sweeps
from tests.trials import spec_of
from tune_sgd import SettingsError
from tune_sgd.patches.cluster import machine_gpus
from tune_sgd.pool.ranks import ReplicaLocation, assign_ranks, choose_backend, visible_gpus
from tune_sgd.runners.operator.settings import OperatorSettings
from tune_sgd.settings.groups import PoolSettings
from tune_sgd.utils.serialization import Serialized

GPUS = PoolSettings(use_gpu=True)


def hosts_of(places):
    return [ReplicaLocation(node, f"address of {node}", node, gpu) for node, gpu in places]


@given(
    st.lists(
        st.tuples(st.sampled_from("ab"), st.sampled_from(["0", "7", "10", "GPU-5e"])),
        min_size=1,
        unique=True,
    )
)
def test_each_rank_uses_its_own_gpu_and_sees_its_neighbours(places):
    hosts = hosts_of(places)
    visible = [visible_gpus(host, hosts) for host in hosts]
    one_host = len({node for node, _ in places}) == 1
    for (node, gpu), seen, info in zip(
        places, visible, assign_ranks(GPUS, hosts, visible), strict=True
    ):
        assert seen[info.gpu_index] == gpu
        assert set(seen) == {other for where, other in places if where == node}
        assert info.local_size == len(seen)
        assert info.address == ("127.0.0.1" if one_host else f"address of {node}")


def test_the_back_end_follows_the_placement():
    together, apart = hosts_of([("a", None)] * 2), hosts_of([("a", None), ("b", None)])
    halves = PoolSettings(use_gpu=True, resources_per_worker={"GPU": 0.5})
    assert choose_backend(PoolSettings(), together) == "shm"
    assert choose_backend(PoolSettings(), apart) == "gloo"
    assert choose_backend(GPUS, apart) == "nccl"
    assert choose_backend(halves, together) == "gloo"
    with pytest.raises(SettingsError, match="one machine"):
        choose_backend(PoolSettings(backend="shm"), apart)


def pretend_cuda():
    """Ray's GPUs are logical here, so the replica trains on its CPU and notes the GPU it chose."""
    import torch

    from tune_sgd.distributed import rendezvous

    def select_device(gpu_index):
        os.environ["CHOSEN"] = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[gpu_index]
        return torch.device("cpu")

    rendezvous.select_device = select_device


@pytest.mark.release
def test_trials_never_share_a_gpu(start_ray, tmp_path, monkeypatch):
    names = ["4", "5", "GPU-6a", "7"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(names))
    start_ray({"num_cpus": 8, "num_gpus": 4})

    def report():
        return (
            os.environ["CHOSEN"],
            ray.get_gpu_ids(),
            os.environ["CUDA_VISIBLE_DEVICES"],
            os.getpid(),
        )

    class Reporting(
        sweeps.trainable(use_gpu=True, backend="gloo", initialization_hook=pretend_cuda)
    ):
        def step(self):
            result = super().step()
            code = Serialized.of(report, "fn")
            replicas = self._session.read(lambda runner: runner.call_function(code))
            # The first three hold their GPUs until all of them run.
            Path(tmp_path, self.trial_id).touch()
            while len(list(tmp_path.glob("*_0*"))) < 3:
                time.sleep(0.05)
            own = os.environ["CUDA_VISIBLE_DEVICES"]
            return result | {"replicas": [pickle.loads(r) for r in replicas], "coordinator": own}

    config = {"num_workers": tune.grid_search([1, 2, 1, 1])}
    analysis = sweeps.run(Reporting, tmp_path, 1, config=config)
    assert sweeps.errors(analysis) == [None] * 4
    trials = sorted((t.last_result for t in analysis.trials), key=lambda row: -row["time_setup_s"])
    assert sorted(gpu for row in trials[:3] for gpu, *_ in row["replicas"]) == sorted(names)
    assert trials[3]["replicas"] in [row["replicas"] for row in trials[:3]], "no actor was reused"
    for row in trials:
        assert row["coordinator"] == ""
        for chosen, given_by_ray, visible, _ in row["replicas"]:
            assert [chosen] == given_by_ray
            assert set(visible.split(",")) == {gpu for gpu, *_ in row["replicas"]}
    start_ray(None)


def test_the_ranks_of_a_grown_pool_see_each_others_gpus(growing, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    settings = {"use_gpu": True, "backend": "gloo", "initialization_hook": pretend_cuda}
    spec = spec_of(OperatorSettings, **toys.REGRESSION, **settings, num_workers=1, max_workers=3)
    assert growing.start(spec).sizes(0, 2, 2)[-1] == 3
    seen = growing.on_ranks(lambda: (os.environ["CHOSEN"], os.environ["CUDA_VISIBLE_DEVICES"]))
    assert seen == [(gpu, "4,5,6") for gpu in "456"]


def test_a_replica_knows_the_gpus_that_ray_has_on_its_machine(big_ray):
    task = ray.remote(num_gpus=1)(lambda: (machine_gpus(), str(ray.get_gpu_ids()[0])))
    names, own = ray.get(task.remote())
    assert len(set(names)) == 4
    assert own in names

"""What differs on macOS and Windows, and under Ray Client."""

import collections
import functools
import multiprocessing
import re
import socket
import subprocess
import sys

import pytest
import ray
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, IterableDataset

from tests import toys
from tests.conftest import wait_until


@pytest.mark.parametrize(("context", "is_stream"), [("spawn", False), ("spawn", True), ("fork", 0)])
def test_loader_subprocesses_take_the_classes_of_a_script(trainer, context, is_stream):
    # No process can import these, as none can import the classes of a script.
    sample = collections.namedtuple("Sample", "inputs target")

    class Points(Dataset):
        data = toys.points(103)

        def __len__(self):
            return len(self.data)

        def __getitem__(self, index):
            return sample(*self.data[index])

    class Stream(IterableDataset):
        def __iter__(self):
            return map(Points().__getitem__, range(103))

    def data(config):
        options = {"multiprocessing_context": context, "worker_init_fn": lambda worker: None}
        return DataLoader(
            Stream() if is_stream else Points(), 6, num_workers=1, timeout=60, **options
        )

    run = trainer(1, data_creator=data)
    run.train()
    toys.assert_close(run, toys.plain_training())


def test_a_torch_without_libuv_forms_a_group(trainer):
    def without_libuv():
        original = dist.TCPStore

        @functools.wraps(original, updated=())
        def store(*args, use_libuv=True, **kwargs):
            if use_libuv:
                raise RuntimeError("use_libuv was requested but PyTorch was build without it")
            return original(*args, use_libuv=False, **kwargs)

        torch.distributed.TCPStore = store

    run = trainer(initialization_hook=without_libuv, **toys.PLAIN)
    run.train()
    toys.assert_close(run, toys.plain_training())


UNDER_RAY_CLIENT = """
import sys, ray
from tests import toys
from tests.faults import with_faults
from tune_sgd import PyTorchTrainer

ray.init(sys.argv[1])
faults = with_faults(sys.argv[2], ("train", 1, 1, "stick"))
with PyTorchTrainer(**toys.REGRESSION | faults | {"timeout_s": 3}, num_workers=2) as trainer:
    trainer.train()
"""


@pytest.mark.release
def test_a_stuck_replica_is_asked_for_its_stack_under_ray_client(small_ray, tmp_path):
    pytest.importorskip("grpc")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    serve = [sys.executable, "-m", "ray.util.client.server", "--mode=legacy", "--host=127.0.0.1"]
    address = ray.get_runtime_context().gcs_address
    with subprocess.Popen([*serve, f"--port={port}", f"--address={address}"]) as server:
        try:
            assert wait_until(is_listening, 60)
            client = [sys.executable, "-c", UNDER_RAY_CLIENT, f"ray://127.0.0.1:{port}", tmp_path]
            error = subprocess.run(client, capture_output=True, text=True).stderr
        finally:
            server.kill()
    assert re.search(r"(?s)Rank 1 on .* is stuck.*in stuck_in_here", error), error


def test_a_loader_that_is_not_ours_takes_the_classes_of_a_script(trials):
    class Points(Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return index

    def train(config, trial):
        options = {"multiprocessing_context": "spawn", "collate_fn": lambda rows: sum(rows)}
        trial.report(total=sum(DataLoader(Points(), 2, num_workers=1, timeout=60, **options)))
        trial.report(method=multiprocessing.get_start_method())

    (row,) = trials.of(train, 1).rows()
    assert (row["total"], row["method"]) == (6, "fork")

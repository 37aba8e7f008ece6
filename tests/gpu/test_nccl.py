"""Pools that take themselves to be on NCCL, with gloo behaving as NCCL's documentation says."""

import functools
import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch.distributed as dist

from tests import toys
from tests.faults import Faulty, fired, with_faults
from tune_sgd import ReplicaError
from tune_sgd.pool.failure import Failure


def imitate_nccl(folder):
    """Destroying the default group waits for all ranks."""
    init, destroy = dist.init_process_group, dist.destroy_process_group

    def destroy_together(group=None):
        if group is None:
            count = len(list(Path(folder).glob(f"left-{dist.get_rank()}-*")))
            Path(folder, f"left-{dist.get_rank()}-{count}").touch()
            while len(list(Path(folder).glob(f"left-*-{count}"))) < dist.get_world_size():
                time.sleep(0.01)
        destroy(group)

    dist.init_process_group = lambda backend, **options: init("gloo", **options)
    dist.destroy_process_group = destroy_together


@pytest.fixture
def on_nccl(trainer, tmp_path, monkeypatch):
    monkeypatch.setattr("tune_sgd.pool.ranks.choose_backend", lambda *_: "nccl")
    hook = functools.partial(imitate_nccl, str(tmp_path))
    return functools.partial(trainer, initialization_hook=hook, **toys.PLAIN)


def test_an_error_on_one_rank_stalls_no_other(on_nccl, tmp_path):
    # A pool that waited for this timeout would outlast the test's own limit.
    run = on_nccl(timeout_s=1000, check=False, **with_faults(tmp_path, ("validate", 0, 1, "raise")))
    with pytest.raises(ReplicaError, match="a fault in the user's code"):
        run.validate()
    assert run.train()["backend"] == "nccl"
    assert len(list(tmp_path.glob("left-*"))) == 2
    toys.assert_close(run, toys.plain_training())


class Watched(Faulty):
    """Rank 0's watchdog ends it once it has waited for longer than `timeout_s`."""

    def compute_loss(self, batch):
        if self.world_rank == 0:
            threading.Timer(3.2, os.kill, (os.getpid(), signal.SIGKILL)).start()
            time.sleep(60)
        return super().compute_loss(batch)


def test_a_rank_that_the_watchdog_ends_comes_with_the_stuck_ranks_stack(on_nccl, tmp_path):
    faults = with_faults(tmp_path, ("train", 0, 1, "stick")) | {"training_operator_cls": Watched}
    message = r"(?s)Rank 0 .* died.*timeout_s=3.*ranks \[1\] is stuck.*in stuck_in_here"
    with pytest.raises(ReplicaError, match=message):
        on_nccl(timeout_s=3, **faults).train()


def test_a_survivor_that_cannot_save_is_not_waited_for_forever(trainer, tmp_path):
    run = trainer(timeout_s=3, **with_faults(tmp_path, ("save", 1, 0, "stick")))
    run.train(1)
    assert run._session.pool.salvage() is None
    assert fired(tmp_path) == 1
    run.shutdown(force=True)


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        (
            "NCCL error in: NCCLUtils.cpp:77, unhandled system error, NCCL version 2.27.3\n"
            "ncclSystemError: System call (e.g. socket, malloc) or external library call failed or "
            "device error.\nLast error:\nError while creating shared memory segment /dev/shm/x",
            "code",
        ),
        ("NCCL error in: NCCLUtils.cpp:77, invalid usage\nDuplicate GPU detected", "code"),
        ("NCCL error: remote process exited or there was a network error\nncclRemoteError", "peer"),
        ("NCCL communicator was aborted on rank 0.", "peer"),
        ("Watchdog caught collective operation timeout: WorkNCCL(SeqNum=3)", "timeout"),
    ],
)
def test_nccls_own_errors_are_not_taken_for_a_slow_peer(text, kind):
    assert Failure.of(dist.DistBackendError(text)).kind == kind


def test_a_barrier_names_no_gpu_since_local_rank_may_be_anothers(trainer, tmp_path, monkeypatch):
    def hook():
        imitate_nccl(str(tmp_path))
        dist.barrier = lambda group, async_op, device_ids: device_ids

    monkeypatch.setattr("tune_sgd.pool.ranks.choose_backend", lambda *_: "nccl")
    run = trainer(initialization_hook=hook)
    assert run.apply_all_workers(lambda: dist.barrier(device_ids=[7])) == [None, None]

"""PyTorchTrainer on real actors."""

import gc
import os
import socket
import sys
import time

import psutil
import pytest
import ray
import torch
import torch.distributed as dist

from tests import toys
from tests.conftest import leftovers, wait_until
from tests.faults import too_small
from tests.toys import PLAIN, REGRESSION, assert_close, plain_training
from tune_sgd import PyTorchTrainer, ReplicaError, SettingsError, TrainingOperator, TuneSGDError


def listening_addresses():
    connections = psutil.Process().net_connections("tcp")
    return {(c.laddr.ip, c.laddr.port) for c in connections if c.status == psutil.CONN_LISTEN}


def test_two_replicas_from_start_to_end(unforked_ray, tmp_path):
    data = ray.put(toys.regression_data({}))
    settings = REGRESSION | PLAIN | {"data_creator": lambda config: ray.get(data)}
    with PyTorchTrainer(**settings, num_replicas=2, resources_per_worker={"CPU": 2}) as trainer:
        assert trainer.apply_all_workers(lambda: (dist.get_rank(), dist.get_world_size())) == [
            (0, 2),
            (1, 2),
        ]
        assert trainer.apply_all_workers(torch.get_num_threads) == [2, 2]
        assert trainer.apply_all_workers(lambda: os.environ["CUDA_VISIBLE_DEVICES"]) == ["", ""]
        heavy = ("ray.tune", "pandas")
        assert trainer.apply_all_workers(lambda: [m for m in heavy if m in sys.modules]) == [[], []]

        port = int(trainer.apply_all_workers(lambda: os.environ["MASTER_PORT"])[0])
        listening = trainer.apply_all_workers(listening_addresses)
        assert ("127.0.0.1", port) in listening[0]
        assert {ip.removeprefix("::ffff:") for rank in listening for ip, _ in rank} == {"127.0.0.1"}
        with pytest.raises(OSError, match="in use"):
            socket.create_server(("127.0.0.1", port))

        trainer.train(7)
        trainer.save(tmp_path / "run.pt")
        first = toys.scores(trainer.train() | trainer.validate())
        assert_close(trainer, plain_training())
        assert_close(trainer, trainer.get_model(), tolerance=0)

        # Neither an error nor a result that cannot travel costs the run.
        with pytest.raises(ReplicaError, match=r"Rank 1 .* ZeroDivisionError"):
            trainer.apply_all_workers(lambda: 1 / 0 if dist.get_rank() else dist.barrier())
        with pytest.raises(ReplicaError, match="pickle"):
            trainer.apply_all_workers(lambda: (number for number in range(3)))
        trainer.restore(tmp_path / "run.pt")
        assert toys.scores(trainer.train() | trainer.validate()) == first
    with pytest.raises(TuneSGDError, match="shutdown"):
        trainer.train()


def test_a_fallback_to_gloo_is_said_once(no_actors, caplog):
    with PyTorchTrainer(**REGRESSION, num_workers=2, initialization_hook=too_small) as trainer:
        # After an error the group forms again, and falls back again.
        with pytest.raises(ReplicaError, match="ZeroDivisionError"):
            trainer.apply_all_workers(lambda: 1 / 0)
        assert trainer.train()["backend"] == "gloo"
    assert caplog.text.count("by gloo, which is slower: /dev/shm cannot hold") == 1


class Unpicklable(Exception):
    def __reduce__(self):
        raise TypeError("cannot be pickled")


class FailsOnRankOne(TrainingOperator):
    def compute_loss(self, batch):
        if self.world_rank == 1 and self.global_step == 3:
            raise Unpicklable("bad sample")
        return super().compute_loss(batch)


def test_an_error_on_one_rank_frees_the_others_and_is_not_retried(big_ray):
    # A rank that waited out timeout_s would run into the test's time limit.
    settings = REGRESSION | {"timeout_s": 1800, "training_operator_cls": FailsOnRankOne}
    trainer = PyTorchTrainer(**settings, num_workers=2, backend="gloo", max_retries=3)
    with pytest.raises(
        ReplicaError, match=r"Rank 1 on .* failed: .*Unpicklable: bad sample"
    ) as raised:
        trainer.train()
    assert (raised.value.rank, raised.value.host) == (1, socket.gethostname())
    assert "in compute_loss" in raised.value.remote_traceback
    assert "gloo" not in str(raised.value)
    assert wait_until(lambda: not leftovers())


def test_a_forgotten_trainer_frees_its_resources(big_ray):
    trainer = PyTorchTrainer(**REGRESSION, **PLAIN)
    trainer.train()
    assert_close(trainer, plain_training())
    assert trainer.apply_all_operators(lambda op: type(op._tune_sgd.state.strategy).__name__) == [
        "Strategy"
    ]
    del trainer
    gc.collect()
    assert wait_until(lambda: not leftovers())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_workers": 3}, "num_workers=3 needs 3 CPUs, but this Ray has 2. Lower num_workers."),
        ({"use_gpu": True}, "needs 1 GPU, but this Ray has 0. Set use_gpu=False."),
        ({"resources_per_worker": {"TPU": 1}}, "needs 1 TPU, but this Ray has 0"),
    ],
)
def test_a_trainer_that_can_never_fit_says_so(small_ray, settings, message):
    with pytest.raises(SettingsError, match=message):
        PyTorchTrainer(**REGRESSION, **settings)


def test_a_trainer_that_finds_no_room_gives_up(small_ray):
    taken = ray.util.placement_group([{"CPU": 2}])
    ray.get(taken.ready())
    with pytest.raises(ReplicaError, match=r"No room .* start_timeout_s=1\b"):
        PyTorchTrainer(**REGRESSION, start_timeout_s=1)
    ray.util.remove_placement_group(taken)


class Slow(TrainingOperator):
    def train_batch(self, batch, batch_info):
        time.sleep(0.1)


@pytest.mark.parametrize("terminal", [True, False])
def test_the_progress_bar_shows_on_a_terminal_only(terminal, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    with PyTorchTrainer(**REGRESSION, num_workers=0, training_operator_cls=Slow) as trainer:
        trainer.train()
    shown = capsys.readouterr().err
    assert "/7" in shown and "train" in shown if terminal else not shown

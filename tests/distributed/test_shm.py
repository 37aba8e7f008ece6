import gc
import itertools
import os
import signal
import stat
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests import toys
from tests.faults import too_small
from tests.quick_trainer import begin
from tests.toys import PLAIN, assert_close, plain_training
from tune_sgd import ReplicaError, SettingsError, TrainingOperator
from tune_sgd.distributed.packing import Packing
from tune_sgd.distributed.shm import segment
from tune_sgd.strategies.shards import Exchange, split_into_rounds


def values_of(rank, length, dtype):
    return torch.randn(length, generator=torch.Generator().manual_seed(rank)).to(dtype)


@pytest.mark.parametrize("num_workers", [2, 3, 4])
def test_sums_are_in_rank_order_and_bit_identical(trainer, num_workers):
    shares = [(rank + 1) / sum(range(num_workers + 1)) for rank in range(num_workers)]
    dtypes = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
    # The longest takes several turns through the slots.
    cases = [(length, dtype) for dtype in dtypes for length in (1, 1001, 700_001)]

    def add_up(operator):
        group, wrong = operator._tune_sgd.state.strategy.comm, []
        for length, dtype in cases:
            own = values_of(group.rank, length, dtype)
            group.weighted_sum(own, shares[group.rank])
            expected = sum(values_of(r, length, dtype) * share for r, share in enumerate(shares))
            wrong += [] if torch.equal(own, expected) else [(length, dtype)]
        return group.backend, wrong

    assert trainer(num_workers).apply_all_operators(add_up) == [("shm", [])] * num_workers


@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_values_of_any_size_are_gathered_and_broadcast(trainer, backend):
    def exchange(operator):
        group = operator._tune_sgd.state.strategy.comm
        sizes = [len(text) for text in group.gather("x" * 5000 * group.rank)]
        tensors = [values_of(group.rank, 400_000, torch.float32), torch.tensor(group.rank == 0)]
        group.broadcast(tensors)
        total = torch.ones(1)
        dist.all_reduce(total)
        same = torch.equal(tensors[0], values_of(0, 400_000, torch.float32))
        return sizes, group.gather(group.rank), same, tensors[1].item(), total.item()

    expected = ([0, 5000, 10000], [0, 1, 2], True, True, 3)
    assert trainer(3, backend=backend).apply_all_operators(exchange) == [expected] * 3


@pytest.mark.parametrize(("num_workers", "laggard"), [(2, 0), (2, 1), (3, 1)])
def test_a_rank_that_runs_ahead_overwrites_nothing_unread(trainer, num_workers, laggard):
    length = 10 * num_workers

    def make_every_three_calls(operator):
        group, wrong = operator._tune_sgd.state.strategy.comm, []
        barrier = group._barrier
        if group.rank == laggard:
            group._barrier = lambda *args: (barrier(*args), time.sleep(0.002))
        (round_,) = split_into_rounds({0: length}, group.size, length)
        exchanges = {name: Exchange(round_, torch.float32, group) for name in "ab"}
        calls = ["average a", "publish a", "average b", "publish b", "sum", "broadcast"]
        for count, call in enumerate(itertools.chain(*itertools.product(calls, repeat=3))):
            ranks = torch.arange(group.size * length).view(group.size, -1).float() + 100 * count
            found, expected = ranks[group.rank].clone(), ranks.sum(0)
            exchange = exchanges.get(call.split()[-1])
            if call == "sum":
                group.weighted_sum(found, 1)
            elif call == "broadcast":
                group.broadcast([found])
                expected = ranks[0]
            elif call.startswith("average"):
                exchange.average([found], 1, group)
                (found,) = exchange.averages.values()
                expected = expected.chunk(group.size)[group.rank]
            else:
                exchange.point_at([found])
                exchange.publish(group)
                expected = torch.cat([row.chunk(group.size)[r] for r, row in enumerate(ranks)])
            wrong += [] if torch.equal(found, expected) else [(count, call)]
        group._barrier = barrier
        return wrong

    assert trainer(num_workers).apply_all_operators(make_every_three_calls) == [[]] * num_workers


def mapped_segments():
    lines = Path("/proc/self/maps").read_text().splitlines()
    return [line for line in lines if "/dev/shm/#" in line]


def test_the_segment_is_nameless_private_and_bounded(trainer):
    def inspect():
        (line,) = mapped_segments()
        files = [
            path for path in Path("/proc/self/fd").iterdir() if "/dev/shm/#" in str(path.resolve())
        ]
        status = files[0].stat()
        return (
            line.endswith("(deleted)"),
            stat.S_IMODE(status.st_mode),
            status.st_nlink,
            status.st_size,
        )

    before = set(os.listdir("/dev/shm"))
    run = trainer(
        model_creator=lambda _: nn.Sequential(
            nn.Linear(4, 2000), nn.Linear(2000, 2000), nn.Linear(2000, 1)
        ),
        config={"lr": 1e-5},
    )
    run.train(2)
    assert run.apply_all_workers(inspect) == [(True, 0o600, 0, 4 << 20)] * 2
    assert {name for name in set(os.listdir("/dev/shm")) - before if "sem.mp" not in name} == set()


def test_a_warm_pool_keeps_no_layout_of_an_ended_run(trainer):
    def count(_):
        return sum(type(each) is Packing for each in gc.get_objects())

    run = trainer()
    counts = []
    for _ in range(3):
        begin(run, **toys.REGRESSION, num_workers=2).train()
        counts.append(run.apply_all_operators(count))
    assert min(counts[0]) > 0
    assert counts[2] == counts[0]


def test_a_rank_that_waits_long_sleeps(trainer):
    def wait(operator):
        if operator.world_rank:
            time.sleep(0.5)
        switches = psutil.Process().num_ctx_switches().voluntary
        yields, original = [], os.sched_yield
        os.sched_yield = lambda: yields.append(time.monotonic()) or original()
        operator._tune_sgd.state.strategy.comm.gather(None)
        return psutil.Process().num_ctx_switches().voluntary > switches, time.monotonic() - max(
            yields, default=0
        )

    slept, since_last_spin_s = trainer().apply_all_operators(wait)[0]
    assert slept
    assert since_last_spin_s > 0.1


def test_a_wait_has_a_deadline(trainer):
    def wait(operator):
        return (
            time.sleep(3)
            if operator.world_rank
            else operator._tune_sgd.state.strategy.comm.gather(None)
        )

    with pytest.raises(ReplicaError, match="Timed out after 2 s waiting for rank 1"):
        trainer(timeout_s=2).apply_all_operators(wait)


def test_a_peers_death_ends_the_wait_though_its_fork_lives(trainer, tmp_path):
    def wait(operator):
        if (tmp_path / "seen").exists():
            return
        if operator.world_rank:
            if not os.fork():
                while not (tmp_path / "seen").exists():
                    time.sleep(0.01)
                os._exit(0)
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            operator._tune_sgd.state.strategy.comm.gather(None)
        except Exception as error:
            (tmp_path / "seen").write_text(str(error))

    run = trainer(max_retries=1)
    run.apply_all_operators(wait)
    assert run.validate()["restarts"] == 1
    assert (tmp_path / "seen").read_text() == "Rank 1 has left the group."


def test_ranks_that_are_out_of_step_are_told(trainer):
    class Skipping(TrainingOperator):
        def train_batch(self, batch, batch_info):
            return None if self.world_rank else super().train_batch(batch, batch_info)

    with pytest.raises(SettingsError, match="out of step"):
        trainer(training_operator_cls=Skipping).train(1)


def another_container():
    real = segment._identity
    segment._identity = lambda path: (str(os.getpid()), *real(path)[1:])


@pytest.mark.parametrize(
    ("hook", "cause"),
    [(too_small, "cannot hold 4 MiB.*shm-size"), (another_container, "cannot reach")],
)
def test_without_shared_memory_auto_falls_back_and_shm_fails(trainer, hook, cause):
    run = trainer(initialization_hook=hook, **PLAIN)
    assert run.train()["backend"] == "gloo"
    assert_close(run, plain_training())
    assert run.apply_all_workers(mapped_segments) == [[], []]
    with pytest.raises(SettingsError, match=f"backend='shm' .*{cause}.*'gloo'"):
        trainer(initialization_hook=hook, backend="shm")


def test_a_model_in_half_precision_trains_alike_on_all_ranks(trainer):
    data = [(inputs.bfloat16(), target.bfloat16()) for inputs, target in toys.points(40)]
    run = trainer(3, model_creator=lambda c: toys.mlp(c).bfloat16(), data_creator=lambda _: data)
    first = run.train()["train_loss"]
    assert run.train(12)["train_loss"] < first / 2
    assert toys.weights(run).isfinite().all()

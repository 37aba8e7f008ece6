"""Run these on a machine with a GPU. They need torch and pytest, but not Ray."""

import pytest
import torch
import torch.distributed as dist

from tests import toys
from tests.quick_trainer import iterate
from tests.toys import PLAIN

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


# The CPU case keeps these tests themselves in working order where there is no GPU.
@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request):
    return request.param


@pytest.fixture
def start(trainer, device):
    def make(num_workers=1, **settings):
        share = {"GPU": 1 / num_workers} if device == "cuda" else {}
        return trainer(num_workers, resources_per_worker=share, **PLAIN, **settings)

    return make


@pytest.mark.parametrize("settings", [{}, {"num_workers": 2}, {"num_workers": 2, "strategy": "ps"}])
def test_training_equals_plain_pytorch_on_the_cpu(start, settings):
    run = start(**settings)
    run.train()
    toys.assert_close(run, toys.plain_training(), 1e-4)


def test_a_lone_replica_has_a_working_group_on_its_device(start, device):
    def check(operator):
        total = torch.ones(1, device=operator.device)
        dist.all_reduce(total)
        assert total.item() == 1
        assert next(operator.model.parameters()).device.type == device

    run = start()
    run.apply_all_operators(check)
    assert run.train(1)["backend"] == {"cuda": "nccl", "cpu": "shm"}[device]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_learns(start, precision):
    run = start(precision=precision)
    first, second = iterate(run), iterate(run)
    assert not second["diverged"]
    assert second["train_loss"] < first["train_loss"] / 2


def test_a_checkpoint_holds_only_cpu_tensors_and_resumes(start, tmp_path):
    first, second = (start(config={"dropout": 0.3}) for _ in range(2))
    first.train(7)
    first.save(tmp_path / "run.pt")
    places = set()
    torch.load(tmp_path / "run.pt", lambda storage, place: places.add(place) or storage)
    assert places == {"cpu"}
    second.restore(tmp_path / "run.pt")
    first.train(), second.train()
    toys.assert_close(first, toys.weights(second), 1e-6)

"""Run these on a machine with a GPU. They need torch and pytest, but not Ray."""

import pytest
import torch
import torch.distributed as dist

from tests import toys
from tests.processes import ProcessPool
from tune_sgd import load_model
from tune_sgd.parcel import Parcel
from tune_sgd.pool.session import Session
from tune_sgd.replica import PYTORCH_WORKER
from tune_sgd.settings import Layer, resolve

NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


# The CPU case keeps these tests themselves in working order where there is no GPU.
@pytest.fixture(params=["cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def device(request):
    return request.param


@pytest.fixture
def start(device):
    sessions = []

    def make(num_workers=1, **settings):
        share = {"GPU": 1 / num_workers} if device == "cuda" else {}
        keywords = toys.REGRESSION | toys.PLAIN | {"resources_per_worker": share} | settings
        resolved = resolve(
            Layer.from_keywords(keywords | {"num_workers": num_workers}), default_seed=0
        )
        sessions.append(Session(ProcessPool(PYTORCH_WORKER, resolved.pool), resolved.plan))
        return sessions[-1]

    yield make
    for session in sessions:
        session.close()


def saved_weights(session, path):
    session.save(path)
    return toys.flat(load_model(path, toys.mlp))


@pytest.mark.parametrize("settings", [{}, {"num_workers": 2}, {"num_workers": 2, "strategy": "ps"}])
def test_training_equals_plain_pytorch_on_the_cpu(start, tmp_path, settings):
    session = start(**settings)
    session.change("train", None, {})
    toys.assert_close(saved_weights(session, tmp_path / "run.pt"), toys.plain_training(), 1e-4)


def test_a_lone_replica_has_a_working_group_on_its_device(start, device):
    def check(operator):
        total = torch.ones(1, device=operator.device)
        dist.all_reduce(total)
        assert total.item() == 1
        assert next(operator.model.parameters()).device.type == device

    session = start()
    session.read("call_with_operator", Parcel.of(check, "fn"))
    assert session.change("train", 1, {})[0]["backend"] == {"cuda": "nccl", "cpu": "shm"}[device]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_learns(start, precision):
    session = start(precision=precision)
    first, second = (session.change("iterate", None, None)[0] for _ in range(2))
    assert not second["diverged"]
    assert second["train_loss"] < first["train_loss"] / 2


def test_a_checkpoint_holds_only_cpu_tensors_and_resumes(start, tmp_path):
    first, second = (start(config={"dropout": 0.3}) for _ in range(2))
    first.change("train", 7, {})
    first.save(tmp_path / "run.pt")
    places = set()
    torch.load(tmp_path / "run.pt", lambda storage, place: places.add(place) or storage)
    assert places == {"cpu"}
    second.load(tmp_path / "run.pt")
    for session in (first, second):
        session.change("train", None, {})
    toys.assert_close(*(saved_weights(s, tmp_path / "end.pt") for s in (first, second)), 1e-6)

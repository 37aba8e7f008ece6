"""What a replica asks of CUDA, with stand-ins for the functions of `torch.cuda`."""

import os

import pytest
import torch
from torch.utils.data import TensorDataset

from tests import toys
from tests.quick_trainer import QuickSGD, begin
from tune_sgd.pool.replica import Replica
from tune_sgd.utils.seeding import isolated_rng
from tune_sgd.utils.serialization import Serialized


def pretend_cuda(put=setattr):
    """`torch.cuda.pretended` is the GPU's generator, and `freed` counts `empty_cache()`."""
    cuda, generator = torch.cuda, torch.Generator()
    vars(cuda).update(pretended=generator, freed=[], resets=[])
    put(cuda, "is_initialized", lambda: True)
    put(cuda, "manual_seed", generator.manual_seed)
    put(cuda, "get_rng_state", generator.get_state)
    put(cuda, "set_rng_state", generator.set_state)
    put(cuda, "reset_peak_memory_stats", lambda: cuda.resets.append(None))
    put(cuda, "empty_cache", lambda: cuda.freed.append(None))


def drawn_on_the_gpu(config):
    config["drawn"] = torch.randn(8, 4, generator=torch.cuda.pretended)
    return TensorDataset(config["drawn"], config["drawn"][:, :1])


def test_data_seed_seeds_the_gpu_and_each_trial_frees_its_memory(trainer):
    run = trainer(initialization_hook=pretend_cuda)
    expected = torch.randn(8, 4, generator=torch.Generator().manual_seed(5))
    for seed in (1, 2):
        settings = {"data_creator": drawn_on_the_gpu, "data_seed": 5, "seed": seed, "check": False}
        begin(run, **toys.REGRESSION | settings, num_workers=2).train()
        for drawn in run.apply_all_operators(lambda operator: operator.config["drawn"]):
            assert torch.equal(drawn, expected)
        assert run.apply_all_workers(lambda: len(torch.cuda.freed)) == [1 + seed] * 2
        assert run.apply_all_workers(lambda: len(torch.cuda.resets)) == [1 + seed] * 2


def test_an_isolated_block_leaves_the_gpus_generator_as_it_was(monkeypatch):
    pretend_cuda(monkeypatch.setattr)
    before = torch.cuda.pretended.manual_seed(1).get_state()
    with isolated_rng(2):
        assert torch.cuda.pretended.initial_seed() == 2
    assert torch.equal(torch.cuda.pretended.get_state(), before)


def test_results_come_to_the_cpu(trainer):
    def tag_as_cuda():
        torch.serialization.location_tag = lambda storage: "cuda:1"

    run = trainer(1, initialization_hook=tag_as_cuda)
    (model,) = run.apply_all_operators(lambda operator: operator.model)
    toys.assert_close(toys.flat(model), toys.initial(), 0)
    assert run.apply_all_workers(lambda: {"a": torch.ones(2)})[0]["a"].tolist() == [1, 1]
    with QuickSGD(lambda *_: toys.initial(), 1, initialization_hook=tag_as_cuda) as sgd:
        toys.assert_close(toys.flat(sgd.for_model(lambda model: model)), toys.initial(), 0)


@pytest.mark.parametrize("is_amd", [False, True])
def test_the_hook_runs_on_its_own_gpu_and_sees_its_neighbours(trainer, is_amd):
    def hook():
        names = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"
        torch.cuda.seen = getattr(torch.cuda, "chosen", None), *map(os.getenv, names)

    def start_another_replica():
        os.environ.update({"HIP_VISIBLE_DEVICES": "7"} if is_amd else {})
        torch.cuda.is_available = lambda: True
        torch.cuda.set_device = lambda index: setattr(torch.cuda, "chosen", index)
        Replica("7").start("builtins:object", Serialized.of(hook, "hook"), ["3", "7"], 1)
        return torch.cuda.seen

    assert trainer(1).apply_all_workers(start_another_replica) == [
        (1, "3,7", "3,7" if is_amd else None)
    ]

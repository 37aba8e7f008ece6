"""What the trainer with creators must get right on a GPU."""

import functools
import gc
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import TensorDataset

from on_gpu.machine import SkippedError
from tests import toys
from tests.checks import loops
from tests.faults import fired, with_faults
from tests.growing import Growing
from tests.quick_trainer import begin
from tests.trials import Trials, spec_of
from tune_sgd import ReplicaError
from tune_sgd.pool.pace import Pace
from tune_sgd.runners.function.settings import FunctionSettings
from tune_sgd.runners.operator.settings import OperatorSettings

#: One sum after the backward pass, DDP's buckets, and the parameter server.
EXCHANGES = [{}, toys.BUCKETS, {"strategy": "ps"}]


def precisions(machine):
    with machine.trainer() as run:
        for precision in ("fp32", "bf16", "fp16"):
            begin(run, **machine.settings(precision=precision)).train()
            toys.assert_close(run, machine.plain(precision), 1e-5)


def one_rank_on_nccl(machine):
    def total(operator):
        dist.all_reduce(ones := torch.ones(1, device=operator.device))
        return ones, next(operator.model.parameters()).device.type

    with machine.trainer() as run:
        ((ones, device),) = run.apply_all_operators(total)
        assert (ones.item(), ones.device.type, device) == (1, "cpu", machine.device)
        assert run.train(1)["backend"] == machine.backend


def two_ranks_on_nccl(machine):
    _check_exchanges(machine, shared=False)


def two_ranks_sharing_a_gpu(machine):
    _check_exchanges(machine, shared=True)


def _check_exchanges(machine, shared):
    expected, in_fp16 = (machine.plain(each, max_grad_norm=0.5) for each in ("fp32", "fp16"))
    with machine.trainer(2, shared) as run:
        for exchange in EXCHANGES:
            settings = machine.settings(2, shared, max_grad_norm=0.5, **exchange)
            begin(run, **settings).train()
            toys.assert_close(run, expected, 1e-4)
        results = []
        for exchange in EXCHANGES:
            settings = machine.settings(2, shared, max_grad_norm=0.5, precision="fp16", **exchange)
            begin(run, **settings).train()
            results.append(toys.weights(run))
            toys.assert_close(results[-1], results[0], 2e-3)
    # A part's loss may overflow at another scale than the whole's, and so skip another step.
    moved = (toys.flat(in_fp16) - toys.flat(toys.initial())).norm()
    assert (results[0] - toys.flat(in_fp16)).norm() < moved / 2


def an_error_stalls_no_rank(machine):
    with tempfile.TemporaryDirectory() as folder:
        faults = with_faults(folder, ("validate", 0, 1, "raise"))
        with machine.trainer(2, timeout_s=60, **faults) as run:
            start, error = time.monotonic(), None
            try:
                run.validate()
            except ReplicaError as raised:
                error = raised
            assert getattr(error, "rank", None) == 1
            run.train()
            assert time.monotonic() - start < 60
            toys.assert_close(run, machine.plain(), 1e-4)


def sync_batch_norm(machine):
    if not machine.has_gpu:
        raise SkippedError("torch has that layer for GPUs only")

    def synced(config):
        return nn.SyncBatchNorm.convert_sync_batchnorm(toys.batch_norm_mlp(config))

    # The parts are of 3 and 2 samples, and in the last batch of 3 and none.
    batches = torch.utils.data.DataLoader(toys.points(103), 5)
    expected = toys.plain_training(batches, model_creator=toys.batch_norm_mlp)
    with machine.trainer(2, shared=True, model_creator=synced, batch_size=5) as run:
        run.train()
        toys.assert_close(run, expected, 1e-3)


def _random_model(config):
    return nn.Sequential(nn.Dropout(0.1), toys.batch_norm_mlp(config))


def virtual_workers(machine):
    random = {"model_creator": _random_model, "batch_size": 16, "dataloader_config": {}}
    with machine.trainer(2, shared=True, sync_batch_norm=False, **random) as real:
        real.train()
        expected = toys.weights(real)
    with machine.trainer(**random, virtual_workers=2) as virtual:
        virtual.train()
        toys.assert_close(virtual, expected, 1e-4)


def fsdp_on_nccl(machine):
    _check_fsdp(machine, shared=False)


def fsdp_sharing_a_gpu(machine):
    _check_fsdp(machine, shared=True)


def _check_fsdp(machine, shared):
    if torch.__version__ < "2.13":
        raise SkippedError("it needs torch 2.13")
    with machine.trainer(2, shared) as run, tempfile.TemporaryDirectory() as folder:
        for precision, tolerance in (("fp32", 1e-4), ("bf16", 2e-3), ("fp16", 2e-3)):
            settings = machine.settings(2, shared, max_grad_norm=0.5, precision=precision)
            begin(run, **settings).train()
            expected = toys.weights(run)
            begin(run, **settings, strategy="fsdp").train(7)
            path = run.save(Path(folder, "run.pt"))
            begin(run, **settings, strategy="fsdp").restore(path)
            run.train()
            assert run.validate()["val_samples"] == 7  # Its last batch leaves rank 1 with nothing.
            toys.assert_close(toys.flat(run.get_model()), expected, tolerance)


def resume_and_kill(machine):
    random = {"model_creator": _random_model, "batch_size": 8, "dataloader_config": {}}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "run.pt")
        with machine.trainer(2, shared=True, **random) as run:
            run.train(7), run.save(path), run.train(9)
            unbroken = toys.weights(run)
            begin(run, **machine.settings(2, shared=True, **random)).restore(path)
            run.train(9)
            toys.assert_close(run, unbroken, 1e-6)
        faults = with_faults(folder, ("train", 10, 1, "kill"))
        with machine.trainer(2, shared=True, max_retries=1, **random, **faults) as run:
            run.train(7), run.train(9)
            assert fired(folder) == 1
            toys.assert_close(run, unbroken, 1e-6)


def kill_on_nccl(machine):
    with tempfile.TemporaryDirectory() as folder:
        faults = with_faults(folder, ("train", 10, 1, "kill"))
        with machine.trainer(2, max_retries=1, **faults) as run:
            run.train()
            assert fired(folder) == 1
            toys.assert_close(run, machine.plain(), 1e-4)


def a_checkpoint_opens_with_no_gpu(machine):
    with tempfile.TemporaryDirectory() as folder, machine.trainer(precision="fp16") as run:
        run.train(), run.save(path := Path(folder, "run.pt"))
        code = f"import torch; print(torch.load({str(path)!r})['models'][0]['3.bias'].item())"
        no_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
        bias = subprocess.check_output([sys.executable, "-c", code], env=no_gpu)
        assert float(bias) == toys.weights(run)[-1]


def data_drawn_on_the_device_is_alike(machine):
    device = machine.device

    def drawn(config):
        config["drawn"] = torch.randn(8, 4, device=device)
        return TensorDataset(config["drawn"], config["drawn"][:, :1])

    with machine.trainer() as run:
        draws = []
        for seed in (1, 2):
            begin(run, **machine.settings(data_creator=drawn, seed=seed)).train()
            draws += run.apply_all_operators(lambda operator: operator.config["drawn"])
        assert torch.equal(*draws)


def _held_bytes():
    if torch.cuda.is_initialized():
        return torch.cuda.memory_reserved()
    return sum(each.nbytes for each in gc.get_objects() if type(each) is nn.Parameter)


def memory_is_freed_between_trials(machine):
    width, held = 2**24 if machine.has_gpu else 2**16, []
    with machine.trainer() as run:
        for config in ({}, {"width": width}, {}):
            begin(run, **machine.settings(config=config)).train(2)
            held += run.apply_all_workers(_held_bytes)
    assert held[2] - held[0] < (held[1] - held[0]) / 10, held


def peak_memory_is_each_trials_own(machine):
    if not machine.has_gpu:
        raise SkippedError("torch counts it for GPUs only")
    peaks = []
    with machine.trainer() as run:
        for config in ({"width": 2**22}, {}):
            begin(run, **machine.settings(config=config)).train(2)
            peaks += run.apply_all_workers(torch.cuda.max_memory_allocated)
    assert peaks[1] < peaks[0] / 2, peaks


def a_trial_grows(machine):
    """From the last GPU, so that a rank's number is not its GPU's."""
    settings = machine.settings(2) | {"num_workers": 1, "max_workers": 2, "steps_per_iteration": 6}
    growing = Growing()
    with pytest.MonkeyPatch.context() as patch:
        record = Pace.record
        patch.setattr(Pace, "record", lambda pace, size, _: record(pace, size, 3600 / size))
        if machine.has_gpu:
            shown = os.getenv("CUDA_VISIBLE_DEVICES", "0,1").split(",")[:2]
            patch.setenv("CUDA_VISIBLE_DEVICES", ",".join(sorted(shown, reverse=True)))
        try:
            assert growing.start(spec_of(OperatorSettings, **settings)).sizes(0, 1, 1)[-1] == 2
            growing.on_ranks(_wait_as_accelerate_does)
            toys.assert_close(growing.weights(), machine.plain(), 1e-4)
        finally:
            growing.close()


def _wait_as_accelerate_does():
    is_on_gpu = torch.cuda.is_initialized()
    dist.barrier(device_ids=[int(os.environ["LOCAL_RANK"])] if is_on_gpu else None)


def the_check_tells_good_loops_from_bad(machine):
    """Under the GPU's own dropout kernels, rounding and backward thread."""

    def summed(model, x, y):
        return loops.mean_loss(model, x, y) * len(x)

    def scored(config, trial, loss):
        model, optimizer, loader = loops.prepared(config, trial)
        for _ in trial.epochs(3):
            for x, y in loader:
                loops.step(optimizer, value := loss(model, x + torch.randn_like(x), y))
            trial.report(loss=value)

    trials = Trials()
    try:
        for loss, outcome in ((loops.mean_loss, "same"), (summed, "differs")):
            train = functools.partial(scored, loss=loss)
            trials.start(spec_of(FunctionSettings, train=train, **machine.pool(2, shared=True)))
            assert loops.finding(trials, "workers").outcome == outcome
            assert loops.finding(trials, "pause").outcome == "same"
    finally:
        trials.close()


def an_optimizer_in_a_hook_is_refused(machine):
    def train(config, trial):
        model, _, loader = loops.prepared(config, trial)
        inner = torch.optim.SGD(model[0].parameters(), 0.1)
        model[0].bias.register_post_accumulate_grad_hook(lambda _: inner.step())
        for _, (x, y) in trial.steps(1, loader):
            loops.mean_loss(model, x, y).backward()

    trials = Trials()
    with pytest.raises(ReplicaError, match="was not prepared"):
        trials.start(spec_of(FunctionSettings, train=train, **machine.pool())).rows()


def _watched_classifier(config):
    """From its third step to its eighth, anything that waits for the GPU raises."""
    model, calls = toys.classifier(config), []

    def watch(module, inputs):
        calls.append(None)
        if torch.cuda.is_initialized():
            torch.cuda.set_sync_debug_mode("error" if 3 <= len(calls) < 8 else "default")

    model.register_forward_pre_hook(watch)
    return model


def the_step_never_waits_for_the_gpu(machine):
    weighted = {"loss_creator": lambda config: nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]))}
    task = {"model_creator": _watched_classifier, "data_creator": toys.class_data}
    with machine.trainer() as run:
        for settings in ({"loss_creator": nn.CrossEntropyLoss}, weighted):
            begin(run, **machine.settings(max_grad_norm=1, **task, **settings))
            assert run.train(10)["global_step"] == 10


_FORKING = """
import os, sys
from tune_sgd.patches.local_ray import fork_server

for module in fork_server.PRELOAD:
    if not module.startswith(("ray.", "tune_sgd.trial.")):
        __import__(module)
assert fork_server.fork_hazard() is None, fork_server.fork_hazard()
torch, device = sys.modules["torch"], sys.argv[1]
for shown in (os.getenv("CUDA_VISIBLE_DEVICES", "0").split(",")[-1], ""):
    if not os.fork():
        os.environ["CUDA_VISIBLE_DEVICES"] = shown
        assert torch.cuda.device_count() == (device == "cuda" and shown != "")
        assert torch.ones(3, device=device if shown else "cpu").sum() == 3
        os._exit(0)
    assert os.wait()[1] == 0
"""


def each_fork_sees_its_own_gpu(machine):
    """After the imports of the server that forks a local Ray's workers."""
    as_users = {k: v for k, v in os.environ.items() if k != "PYTORCH_NVML_BASED_CUDA_CHECK"}
    subprocess.run([sys.executable, "-c", _FORKING, machine.device], env=as_users, check=True)


ALL = [
    *(precisions, one_rank_on_nccl, two_ranks_on_nccl, two_ranks_sharing_a_gpu),
    *(an_error_stalls_no_rank, sync_batch_norm, virtual_workers, resume_and_kill, kill_on_nccl),
    *(fsdp_on_nccl, fsdp_sharing_a_gpu),
    *(a_checkpoint_opens_with_no_gpu, data_drawn_on_the_device_is_alike),
    *(memory_is_freed_between_trials, the_step_never_waits_for_the_gpu),
    *(each_fork_sees_its_own_gpu, peak_memory_is_each_trials_own, a_trial_grows),
    *(the_check_tells_good_loops_from_bad, an_optimizer_in_a_hook_is_refused),
]

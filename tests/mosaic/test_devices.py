"""Composer's DeviceGPU in a replica, with stand-ins for the functions of `torch.cuda`."""

import types

import pytest

composer = pytest.importorskip("composer")

import torch  # noqa: E402

from tune_sgd.mosaic.construction import construct  # noqa: E402


@pytest.mark.parametrize("allow_tf32", [False, None])
def test_a_script_for_composers_launcher_gets_its_own_gpu_and_keeps_its_tf32(trainer, allow_tf32):
    def note_device(built, loggers, device, **options):
        built.logger = types.SimpleNamespace(destinations=loggers)
        built.state = types.SimpleNamespace(callbacks=[], device=device)

    def init(config):
        composer.utils.dist.initialize_dist("gpu")
        device = "gpu" if allow_tf32 is None else composer.devices.DeviceGPU(allow_tf32=allow_tf32)
        return composer.Trainer(train_dataloader=[], max_duration="1ep", device=device)

    def on_the_fourth_gpu():
        chosen = []
        torch.cuda.is_available, torch.cuda.set_device = lambda: True, chosen.append
        torch.cuda.current_device = lambda: chosen[-1].index
        composer.Trainer.__init__ = note_device
        comm = types.SimpleNamespace(size=1, device=torch.device("cuda", 3))
        built, _ = construct(init, {}, comm, 0, False, [])
        indices = {each.index for each in (*chosen, built.state.device._device)}
        return indices, torch.backends.cuda.matmul.allow_tf32

    assert trainer(1).apply_all_workers(on_the_fourth_gpu) == [({3}, allow_tf32 is None)]

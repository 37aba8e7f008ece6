"""The devices at hand, replicas on them, and the plain loop that those are compared with."""

import torch
from torch import nn
from torch.utils.data import DataLoader

from tests import toys
from tests.quick_trainer import QuickTrainer, processes

# Others might start CUDA in the process from which the replicas are forked.
processes.PRELOAD[:] = ["torch._dynamo", "tune_sgd.runners.operator.runner", processes.__name__]
HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class SkippedError(Exception):
    """The check needs something that this machine lacks."""


class Machine:
    def __init__(self, device):
        self.device, self.has_gpu = device, device == "cuda"
        #: For two ranks with a device each. On CPUs, gloo stands in for NCCL.
        self.backend = "nccl" if self.has_gpu else "gloo"

    def __str__(self):
        if not self.has_gpu:
            return "the CPU"
        return f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}"

    def pool(self, workers=1, shared=False):
        """The settings for that many replicas, on a device each or on one that is `shared`."""
        if self.has_gpu and not shared and torch.cuda.device_count() < workers:
            raise SkippedError(f"it needs {workers} GPUs")
        resources = {"GPU": 1 / workers if shared else 1} if self.has_gpu else {}
        backend = "gloo" if shared else self.backend
        return {"num_workers": workers, "resources_per_worker": resources, "backend": backend}

    def trainer(self, workers=1, shared=False, **settings):
        return QuickTrainer(**self.settings(workers, shared, **settings))

    def settings(self, workers=1, shared=False, **settings):
        return {**toys.REGRESSION, **toys.PLAIN, **self.pool(workers, shared), **settings}

    def plain(self, precision="fp32", model_creator=toys.mlp, max_grad_norm=None):
        """One epoch of a loop that uses nothing from tune_sgd."""
        model = toys.initial(model_creator).to(self.device)
        start, optimizer = toys.flat(model), toys.sgd(model, {})
        scaler = torch.amp.GradScaler(self.device, enabled=precision == "fp16")
        for inputs, target in DataLoader(toys.points(103), 6):
            optimizer.zero_grad()
            with torch.autocast(self.device, HALF_TYPES.get(precision), precision != "fp32"):
                loss = nn.functional.mse_loss(model(inputs.to(self.device)), target.to(self.device))
            scaler.scale(loss).backward()
            if max_grad_norm:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm)
            scaler.step(optimizer)
            scaler.update()
        assert (toys.flat(model) - start).abs().max() > 0.1, "the plain loop learned nothing"
        return model

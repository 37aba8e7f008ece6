"""Each other kind of trial learns what the plain loop does, through a pause after its first result.

They run on two GPUs under NCCL if there are two, and else on two ranks that share one.
"""

import importlib.util
import tempfile

import torch
from torch import nn
from torch.utils.data import DataLoader

from on_gpu.machine import SkippedError
from tests import toys
from tests.quick_trainer import QuickSGD
from tests.trials import Trials, spec_of

#: Composer pads a ragged batch, so all are whole.
DATA = toys.points(48)


def _pool(machine):
    return machine.pool(2, shared=machine.has_gpu and torch.cuda.device_count() < 2)


def _expected():
    return toys.plain_training(DataLoader(DATA, 6), epochs=2)


def _check(machine, group, **code):
    trials, spec = Trials(), spec_of(group, **_pool(machine), **code)
    try:
        (first,) = trials.start(spec).rows(1)
        assert not first["done"]
        trials.start(spec, trials.save()).rows()
        toys.assert_close(trials.weights(), _expected(), 1e-4)
    finally:
        trials.close()


def _need(package):
    if importlib.util.find_spec(package) is None:
        raise SkippedError(f"{package} is not installed")


class WithLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = toys.initial()

    def forward(self, inputs, target):
        return nn.functional.mse_loss(self.net(inputs), target)


def distributed_sgd(machine):
    options = {"optimizer_creator": toys.sgd, "gpu": machine.has_gpu, **_pool(machine)}
    with QuickSGD(lambda worker, device: WithLoss(), **options) as run:
        for batch in [*DataLoader(DATA, 6)] * 2:
            run.step(batch)
        toys.assert_close(toys.flat(run.for_model(lambda model: model)), _expected(), 1e-4)


def function(machine):
    from tune_sgd.runners.function.settings import FunctionSettings

    def train(config, trial):
        model = WithLoss()
        model, optimizer, loader = trial.prepare(model, toys.sgd(model, {}), DataLoader(DATA, 6))
        for _ in trial.epochs(2):
            for batch in loader:
                optimizer.zero_grad()
                (loss := model(*batch)).backward()
                optimizer.step()
            trial.report(train_loss=loss)

    _check(machine, FunctionSettings, train=train)


def lightning(machine):
    _need("lightning")
    from tune_sgd.lightning.settings import LightningSettings

    def module(config):
        from lightning import LightningModule

        class Module(WithLoss, LightningModule):
            def training_step(self, batch):
                self.log("train_loss", loss := self(*batch), on_epoch=True)
                return loss

            def train_dataloader(self):
                return DataLoader(DATA, 6)

            def configure_optimizers(self):
                return toys.sgd(self, {})

        return Module()

    _check(machine, LightningSettings, module_creator=module, trainer_config={"max_epochs": 2})


def transformers(machine):
    _need("accelerate")
    from tune_sgd.huggingface.settings import TransformersSettings

    def trainer(config):
        from transformers import Trainer, TrainingArguments

        class Model(WithLoss):
            def forward(self, inputs, labels):
                return {"loss": super().forward(inputs, labels)}

        args = TrainingArguments(
            tempfile.gettempdir(),
            num_train_epochs=2,
            per_device_train_batch_size=3,
            train_sampling_strategy="sequential",
            lr_scheduler_type="constant",
            max_grad_norm=0,
            eval_strategy="epoch",
        )
        model, rows = Model(), [{"inputs": inputs, "labels": target} for inputs, target in DATA]
        collate, optimizers = torch.utils.data.default_collate, (toys.sgd(model, {}), None)
        return Trainer(model, args, collate, rows, rows, optimizers=optimizers)

    _check(machine, TransformersSettings, trainer_creator=trainer)


def composer(machine):
    _need("composer")
    from tune_sgd.mosaic.settings import ComposerSettings

    has_gpu = machine.has_gpu

    def trainer(config):
        from composer import ComposerModel, Trainer, devices, utils

        class Model(WithLoss, ComposerModel):
            def forward(self, batch):
                return super().forward(*batch)

            def loss(self, outputs, batch):
                return outputs

        device = devices.DeviceGPU(allow_tf32=False) if has_gpu else devices.DeviceCPU()
        utils.dist.initialize_dist(device)
        loader = DataLoader(DATA, 3, sampler=utils.dist.get_sampler(DATA))
        return Trainer(
            model=(model := Model()),
            train_dataloader=loader,
            max_duration="2ep",
            optimizers=toys.sgd(model, {}),
            device=device,
            precision="fp32",
        )

    _check(machine, ComposerSettings, trainer_init_per_worker=trainer)


ALL = [distributed_sgd, function, lightning, transformers, composer]

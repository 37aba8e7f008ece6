"""The work of `work.py` as a LightningModule and as a transformers Trainer.

Each is imported only when it is asked for, so that a sweep pays for one framework.
"""

import tempfile

import torch
import work
from torch import nn
from torch.utils.data import DataLoader


def lightning_module(folder, config):
    from lightning import LightningModule

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.net = work.make_model(folder)

        def training_step(self, batch):
            return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

        def validation_step(self, batch):
            correct = self.net(batch[0]).argmax(1) == batch[1]
            self.log("val_accuracy", correct.float().mean(), sync_dist=True)
            self.log("lr_in_use", self.optimizers().param_groups[0]["lr"], sync_dist=True)

        def configure_optimizers(self):
            return work.make_optimizer(self, config)

    return Module()


def loaders(folder, batch_size):
    train, validation = work.load(folder)
    return DataLoader(train, batch_size, shuffle=True), DataLoader(validation, batch_size)


class WithLoss(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, inputs, labels):
        scores = self.net(inputs)
        return {"loss": nn.functional.cross_entropy(scores, labels), "logits": scores}


def transformers_trainer(folder, config, epochs, **arguments):
    from transformers import Trainer, TrainingArguments

    def collate(samples):
        inputs, labels = torch.utils.data.default_collate(samples)
        return {"inputs": inputs, "labels": labels}

    def metrics(prediction):
        correct = prediction.predictions.argmax(1) == prediction.label_ids
        return {"accuracy": correct.mean(), "lr_in_use": optimizer.param_groups[0]["lr"]}

    defaults = {"output_dir": tempfile.gettempdir(), "save_strategy": "no"}
    args = TrainingArguments(
        num_train_epochs=epochs,
        per_device_train_batch_size=work.BATCH // work.WORKERS,
        per_device_eval_batch_size=work.BATCH // work.WORKERS,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        eval_strategy="epoch",
        seed=round(config["lr"] * 1e6),
        use_cpu=True,
        disable_tqdm=True,
        **defaults | arguments,
    )
    model = WithLoss(work.make_model(folder))
    optimizer = work.make_optimizer(model, config)
    data = work.load(folder)
    return Trainer(
        model, args, collate, *data, compute_metrics=metrics, optimizers=(optimizer, None)
    )

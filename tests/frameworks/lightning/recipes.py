"""LightningModules as people write them, and plain Lightning in one process as the oracle."""

import lightning as L
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

from tests import toys
from tests.trials import spec_of
from tune_sgd.lightning.settings import LightningSettings

#: In batches of 10 the last has one sample, so some ranks get none of it.
TRAIN, VALIDATION = toys.points(41, classes=3), toys.points(23, seed=1, classes=3)


class Noisy(Dataset):
    def __len__(self):
        return len(TRAIN)

    def __getitem__(self, index):
        inputs, label = TRAIN[index]
        return inputs + 0.1 * torch.randn(4), label


def loaders(config):
    size, subprocesses = config.get("batch_size", 10), config.get("subprocesses", 0)
    data, shuffle = (Noisy(), True) if config.get("random") else (TRAIN, False)
    train = DataLoader(data, size, shuffle=shuffle, num_workers=subprocesses)
    return train, DataLoader(VALIDATION, 5)


class Classifier(L.LightningModule):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters()
        self.config = config
        layers = [nn.Linear(4, 8), nn.Linear(8, 8).requires_grad_(False)]
        layers += [nn.BatchNorm1d(8), nn.Dropout(0.2)] if config.get("random") else []
        self.net = nn.Sequential(*layers, nn.Tanh(), nn.Linear(8, 3))
        self.unused = nn.Linear(1, 1)
        self.train_acc = torchmetrics.Accuracy("multiclass", num_classes=3)
        self.val_f1 = torchmetrics.F1Score("multiclass", num_classes=3, average="macro")

    def loss(self, batch):
        scores, weight = self.net(batch[0]), self.config.get("class_weights")
        return F.cross_entropy(scores, batch[1], weight and torch.tensor(weight)), scores

    def training_step(self, batch, batch_idx):
        loss, scores = self.loss(batch)
        self.train_acc(scores, batch[1])
        self.log("train_loss", loss, on_step=True, on_epoch=True)
        self.log("train_acc", self.train_acc, on_step=True, on_epoch=True)
        self.log("train_peak", scores.max(), reduce_fx="max", on_step=False, on_epoch=True)
        self.log("train_seen", float(len(scores)), reduce_fx="sum", on_step=False, on_epoch=True)
        self.log("train_score", scores.mean())
        return loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        loss, scores = self.loss(batch)
        self.val_f1.update(scores, batch[1])
        self.log_dict({"val_loss": loss, "val_f1": self.val_f1, "val_spread": scores.std()})
        self.log("val_seen", float(len(scores)), reduce_fx="sum", sync_dist=True)

    def configure_optimizers(self):
        config, schedulers = self.config, torch.optim.lr_scheduler
        trained = [p for p in self.parameters() if p.requires_grad]
        lr, decay = config.get("lr", 0.1), config.get("weight_decay", 0.0)
        optimizer = torch.optim.SGD(trained, lr, momentum=0.9, weight_decay=decay)
        if config.get("plateau"):
            plateau = schedulers.ReduceLROnPlateau(optimizer, factor=0.5, patience=1, threshold=0.5)
            return [optimizer], [{"scheduler": plateau, "monitor": config["plateau"]}]
        warm_up = schedulers.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 20))
        return [optimizer], [{"scheduler": warm_up, "interval": "step"}]


class Gan(L.LightningModule):
    def __init__(self, config):
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = nn.Linear(4, 4), toys.mlp({})

    def training_step(self, batch):
        real = batch[0]
        for optimizer, sign in zip(self.optimizers(), (-1, 1), strict=True):
            with self.toggled_optimizer(optimizer):
                loss = F.softplus(sign * self.critic(self.generator(real.flip(1)))).mean()
                loss = loss + F.softplus(-self.critic(real)).mean() * (sign > 0)
                optimizer.zero_grad()
                self.manual_backward(loss)
                optimizer.step()
            self.log(f"loss_{sign}", loss)
        self.lr_schedulers().step()

    def train_dataloader(self):
        return DataLoader(TRAIN, 10)

    def configure_optimizers(self):
        optimizers = [toys.sgd(self.generator, {}), toys.sgd(self.critic, {})]
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.9)]


class TwoSets(Classifier):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch["long"], 0) + self.loss(batch["short"])[0]


def two_sets(config):
    short = toys.points(12, seed=3, classes=3)
    return {"long": DataLoader(toys.points(40, classes=3), 8), "short": DataLoader(short, 4)}


def spec(module=Classifier, data=loaders, trainer=None, workers=2, settings=None, **config):
    keywords = trainer if callable(trainer) else {"max_epochs": 3, **(trainer or {})}
    return spec_of(
        LightningSettings,
        module_creator=module,
        data_creator=data,
        trainer_config=keywords,
        num_workers=workers,
        config=config,
        **settings or {},
    )


def plain(module=Classifier, data=loaders, trainer=None, package=L, **config):
    """The module after a plain `fit`, and `callback_metrics` after each epoch."""
    rows = []

    class Recorder(
        package.pytorch.callbacks.Checkpoint if package is L else package.callbacks.Checkpoint
    ):
        def on_train_epoch_end(self, trainer, _):
            rows.append({key: value.item() for key, value in trainer.callback_metrics.items()})

    keywords = trainer(config) if callable(trainer) else {"max_epochs": 3, **(trainer or {})}
    keywords["callbacks"] = [*keywords.get("callbacks", ()), Recorder()]
    start = toys.flat(built := toys.initial(module, config))
    torch.manual_seed(0)
    made = data(config) if data else ()
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    package.Trainer(**quiet | keywords).fit(built, *made if isinstance(made, tuple) else [made])
    assert (toys.flat(built) - start).abs().max() > 1e-3, "the oracle learned nothing"
    return built, rows

"""Any worker count learns and reports what plain Lightning does in one process."""

import re

import lightning as L
import pytest
import pytorch_lightning
import torch
import torchmetrics
from lightning.pytorch import callbacks
from torch.nn import functional as F
from torch.utils.data import DataLoader, random_split

from tests import toys
from tests.checks.loops import finding
from tests.frameworks.lightning import recipes
from tests.frameworks.lightning.recipes import TRAIN, VALIDATION, Classifier, Gan, TwoSets, two_sets

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore")]


def assert_as_plain(trials, workers=2, settings=None, package=L, **recipe):
    module, expected = recipes.plain(package=package, **recipe)
    rows = trials.start(recipes.spec(workers=workers, settings=settings, **recipe)).rows()
    toys.assert_close(trials.weights(), module)
    assert [row["done"] for row in rows] == [False] * (len(expected) - 1) + [True]
    for row, wanted in zip(rows, expected, strict=True):
        assert wanted
        assert {key: row[key] for key in wanted} == pytest.approx(wanted, abs=1e-5)
    return rows


@pytest.mark.parametrize("workers", [0, 1, 2, 3])
def test_ragged_batches_and_values_logged_without_sync_dist(trials, workers):
    rows = assert_as_plain(trials, workers)
    assert [(row["epoch"], row["global_step"], row["train_samples"]) for row in rows] == [
        (epoch, 5 * epoch, 41) for epoch in (1, 2, 3)
    ]
    assert rows[0]["backend"] == "shm" or workers < 2


@pytest.mark.parametrize("workers", [2, 3])
def test_ranks_that_take_turns_at_validation_log_the_same(trials, workers):
    assert_as_plain(trials, workers, {"shard_validation": True})


def test_on_gloo(trials):
    assert assert_as_plain(trials, settings={"backend": "gloo"})[0]["backend"] == "gloo"


def test_class_weights_accumulation_and_clipping(trials):
    trainer = {"accumulate_grad_batches": 3, "gradient_clip_val": 0.1}
    assert_as_plain(trials, 3, trainer=trainer, class_weights=[1.0, 5.0, 0.2], batch_size=7, lr=1)


class Smoothed(recipes.Classifier):
    weights = torch.tensor([1.0, 2.0, 5.0])

    def loss(self, batch):
        scores = self.net(batch[0])
        loss = torch.nn.functional.cross_entropy(
            scores, batch[1], self.weights, label_smoothing=0.1
        )
        return loss, scores

    def loss_weight(self, batch):
        return self.weights[batch[1]].sum()


def test_class_weights_with_label_smoothing_are_exact_once_declared(trials):
    trials.start(recipes.spec(Smoothed)).rows()
    toys.assert_close(trials.weights(), recipes.plain(Smoothed)[0])


def test_limits_count_global_batches(trials):
    assert_as_plain(trials, trainer={"limit_train_batches": 3, "limit_val_batches": 3})


def test_several_validation_loaders(trials):
    def data(config):
        return recipes.loaders(config)[0], [DataLoader(VALIDATION, 5), DataLoader(TRAIN, 9)]

    for settings in ({}, {"shard_validation": True}):
        assert "val_loss/dataloader_idx_1" in assert_as_plain(trials, 2, settings, data=data)[0]


def test_streams(trials):
    def data(config):
        return DataLoader(toys.Stream(TRAIN), 10), DataLoader(toys.Stream(VALIDATION), 5)

    assert_as_plain(trials, data=data)


class Collecting(Classifier):
    """Scores the validation set as a whole, which no mean over ranks would give."""

    def __init__(self, config):
        super().__init__(config)
        self.scores, self.total = [], torchmetrics.SumMetric()

    def validation_step(self, batch, batch_idx):
        self.scores.append(self.net(batch[0]))
        self.total.update(len(batch[0]))

    def on_validation_epoch_end(self):
        scores, self.scores = self.all_gather(torch.cat(self.scores)).flatten(), []
        self.log_dict({"val_median": scores.median(), "val_count": self.total.compute()})
        self.log("val_scores", float(len(scores)))
        self.total.reset()


def test_validation_outputs_that_the_module_collects(trials):
    assert assert_as_plain(trials, module=Collecting)[0]["val_count"] == 23


class Counting(Classifier):
    def validation_step(self, batch, batch_idx):
        self.log("ranks_seen", float(2**self.global_rank), reduce_fx="sum")


@pytest.mark.parametrize(("shard", "total"), [(True, 1 + 2 + 1 + 2 + 1), (None, 5), (False, 5)])
def test_the_ranks_take_turns_at_validation_batches(trials, shard, total):
    spec = recipes.spec(Counting, settings={"shard_validation": shard})
    assert trials.start(spec).rows(1)[0]["ranks_seen"] == total


def test_manual_optimization_with_the_modules_own_loader(trials):
    assert_as_plain(trials, 3, module=Gan, data=None)


def test_a_short_training_loader_cycles_beside_a_long_one(trials):
    assert_as_plain(trials, module=TwoSets, data=two_sets)


class Summed(Classifier):
    def training_step(self, batch, batch_idx):
        self.log("train_size", float(len(batch[0])), reduce_fx="sum")
        return F.cross_entropy(self.net(batch[0]), batch[1], reduction="sum")


class DeclaredSum(Summed):
    def loss_weight(self, batch):
        return "sum"


def test_a_summed_loss_is_refused_until_it_is_declared(trials):
    found = finding(trials.start(recipes.spec(Summed)), "workers")
    assert found.outcome == "differs"
    assert re.search(r"sum over the batch.*loss_weight", found.detail), found.detail
    assert_as_plain(trials, module=DeclaredSum, lr=0.01)


class Unfreeze(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[0], optimizer, initial_denom_lr=2)


def unfreezing(config):
    return {"max_epochs": 4, "callbacks": [Unfreeze()]}


def test_a_layer_that_thaws_is_averaged_too(trials):
    """Under DDP it would not be: the wrapper takes its parameters as it is built."""
    module, _ = recipes.plain(trainer=unfreezing, plateau="val_loss")
    spec = recipes.spec(trainer=unfreezing, plateau="val_loss")
    trials.start(spec).rows(2)
    trials.start(spec, trials.save()).rows()
    toys.assert_close(trials.weights(), module)


class Split(L.LightningDataModule):
    def setup(self, stage):
        self.train, self.validation = random_split(TRAIN, [30, 11])

    def train_dataloader(self):
        return DataLoader(self.train, 10)

    def val_dataloader(self):
        return DataLoader(self.validation, 4)


class Labels(Classifier):
    def validation_step(self, batch, batch_idx):
        self.log("inputs", batch[0].sum(), reduce_fx="sum")


def test_a_data_modules_random_split_is_the_same_in_every_trial(trials):
    assert_as_plain(trials, data=lambda config: Split())
    specs = [recipes.spec(Labels, lambda _: Split(), settings={"seed": seed}) for seed in (1, 2)]
    assert len({trials.start(spec).rows(1)[0]["inputs"] for spec in specs}) == 1


class OtherCopy(pytorch_lightning.LightningModule):
    def __init__(self, config):
        super().__init__()
        self.net = toys.classifier(config)

    def training_step(self, batch):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self):
        return toys.sgd(self, {})


def test_pytorch_lightning(trials):
    rows = assert_as_plain(trials, module=OtherCopy, package=pytorch_lightning)
    spec = recipes.spec(OtherCopy)
    trials.start(spec).rows(1)
    assert trials.start(spec, trials.save()).rows()[-1]["val_loss"] == rows[-1]["val_loss"]

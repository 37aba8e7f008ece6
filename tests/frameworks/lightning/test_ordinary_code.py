"""Modules as people write them give plain Lightning's numbers under the default settings."""

import copy

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from lightning.pytorch import callbacks
from torch import nn
from torch.distributed import all_reduce
from torch.nn import functional as F
from torch.utils.data import BatchSampler, DataLoader, Subset

from tests import toys
from tests.frameworks.lightning import recipes
from tests.frameworks.lightning.recipes import TRAIN, VALIDATION, Classifier
from tests.frameworks.lightning.test_exactness import assert_as_plain
from tests.frameworks.scored import scored_models
from tests.trials import assert_resumed_equals_unbroken
from tune_sgd import SettingsError

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore")]


class Joining(Classifier):
    def __init__(self, config):
        super().__init__(config)
        self.restarted = torchmetrics.SumMetric()
        self.trained = torchmetrics.SumMetric()
        self.listed = {"seen": torchmetrics.SumMetric()}

    def training_step(self, batch, batch_idx):
        self.trained.update(len(batch[0]))
        return super().training_step(batch, batch_idx)

    def on_validation_epoch_start(self):
        self.scores = []
        self.restarted.reset()
        self.listed["seen"].reset()

    def validation_step(self, batch, batch_idx):
        self.scores.append(self.net(batch[0]))
        self.restarted.update(len(batch[0]))
        self.listed["seen"].update(len(batch[0]))

    def on_validation_epoch_end(self):
        count = torch.tensor(float(sum(map(len, self.scores))))
        local = torchmetrics.SumMetric()
        local.update(count.clone())
        self.log_dict({"count": count, "local": local.compute()})
        self.log_dict({"restarted": self.restarted.compute(), "trained": self.trained.compute()})
        self.log("mean", self.all_gather(count).sum() / self.trainer.world_size)

    def on_train_epoch_end(self):
        self.log("listed", self.listed["seen"].compute())


def test_code_that_joins_the_ranks_counts_each_sample_once(trials):
    last = assert_as_plain(trials, module=Joining)[-1]
    assert {last[key] for key in ("count", "local", "restarted", "mean", "listed")} == {23}
    assert last["trained"] == 3 * 41


class Keeping(Classifier):
    def on_validation_epoch_start(self):
        self.scores = []

    def validation_step(self, batch, batch_idx):
        self.scores.append(self.net(batch[0]))


class Median(L.Callback):
    def on_validation_epoch_end(self, trainer, module):
        module.log("median", torch.cat(module.scores).median())


def test_a_callback_scores_what_the_module_collected(trials):
    assert_as_plain(
        trials, module=Keeping, trainer=lambda _: {"max_epochs": 2, "callbacks": [Median()]}
    )


class Counter:
    def total(self, count):
        if dist.is_initialized():
            all_reduce(count)
        return count


class Reducing(Keeping):
    def __init__(self, config):
        super().__init__(config)
        self.counter = Counter()

    def on_validation_epoch_end(self):
        scores = torch.cat(self.scores)
        self.log("count", self.counter.total(torch.tensor(float(len(scores)))))
        self.log("ranks", self.counter.total(torch.ones(())) / self.trainer.world_size)
        self.log("mean", scores.mean())
        self.log("median", self.all_gather(scores).median())


def sampled(config):
    batches = BatchSampler(range(len(VALIDATION)), 5, False)
    return recipes.loaders(config)[0], DataLoader(VALIDATION, batch_sampler=batches)


@pytest.mark.parametrize("data", [recipes.loaders, sampled])
def test_a_sum_through_torch_distributed_gets_a_split_validation(trials, data):
    assert assert_as_plain(trials, module=Reducing, data=data)[0]["count"] == 23


class Hidden(Keeping):
    def on_validation_epoch_end(self):
        getattr(dist, "all_" + "reduce")(torch.ones(1))


class ReducingEachBatch(Classifier):
    def validation_step(self, batch, batch_idx):
        loss = self.loss(batch)[0]
        if dist.is_initialized():
            all_reduce(loss)
        self.log("val_loss", loss / self.trainer.world_size)


def one_batch(config):
    return recipes.loaders(config)[0], DataLoader(VALIDATION, 100)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"module": Hidden}, "whole validation set.*shard_validation=True"),
        ({"module": ReducingEachBatch}, "other validation batches.*shard_validation=False"),
        ({"module": Reducing, "data": one_batch}, r"all_reduce\(count.*too few batches"),
    ],
)
def test_a_sum_that_would_count_samples_twice_is_refused(trials, recipe, message):
    with pytest.raises(SettingsError, match=message):
        trials.start(recipes.spec(**recipe)).rows(1)


def test_a_mean_over_the_ranks_is_allowed_on_the_whole_set(trials):
    assert_as_plain(trials, settings={"shard_validation": False}, module=ReducingEachBatch)


class Flattening(Keeping):
    def on_validation_epoch_end(self):
        scores = self.all_gather(torch.cat(self.scores))
        scores = scores.flatten(0, 1) if self.trainer.world_size > 1 else scores
        self.log("rows", float(len(scores)))


def test_code_that_asks_for_the_world_size_gets_the_shape_that_it_expects(trials):
    assert assert_as_plain(trials, module=Flattening)[0]["rows"] == 23


class Contrastive(Classifier):
    def training_step(self, batch, batch_idx):
        own, scores = self.loss(batch)
        rows = self.all_gather(scores, sync_grads=True).reshape(-1, 3)
        labels = self.all_gather(batch[1]).flatten()
        are_alike = (labels[:, None] == labels).float()
        loss = F.binary_cross_entropy_with_logits(rows @ rows.T, are_alike)
        return loss + own if self.config["mixed"] else loss


class Dice(Classifier):
    def training_step(self, batch, batch_idx):
        chances = self.net(batch[0]).softmax(1)
        hit = self.all_gather(chances.gather(1, batch[1][:, None]).sum(), sync_grads=True).sum()
        return 1 - hit / (1 + self.all_gather(chances.square().sum(), sync_grads=True).sum())


@pytest.mark.parametrize(
    ("module", "mixed"), [(Contrastive, False), (Contrastive, True), (Dice, False)]
)
def test_a_loss_over_the_gathered_batch(trials, module, mixed):
    # Batches of 10 and of 1 leave three ranks with unequal parts, and with none.
    assert_as_plain(trials, 3, module=module, mixed=mixed)


class Normed(Classifier):
    def __init__(self, config):
        super().__init__(config)
        self.net.insert(1, nn.BatchNorm1d(8))


def test_batch_norm_on_few_samples_a_worker(trials):
    assert_as_plain(trials, module=Normed, batch_size=13, trainer={"precision": "64-true"})


class ScheduleFree(Classifier):
    def configure_optimizers(self):
        import schedulefree

        return schedulefree.SGDScheduleFree(self.net[-1].parameters(), 1.0)

    def on_train_epoch_start(self):
        self.optimizers().optimizer.train()

    def on_validation_start(self):
        self.optimizers().optimizer.eval()

    def on_validation_end(self):
        self.optimizers().optimizer.train()


def test_a_schedule_free_optimizer(trials, tmp_path):
    pytest.importorskip("schedulefree")
    spec = recipes.spec(ScheduleFree, workers=0)
    assert_resumed_equals_unbroken(trials, spec)
    for row, module in scored_models(trials, spec, Classifier, tmp_path):
        assert module.loss(VALIDATION.tensors)[0].item() == pytest.approx(row["val_loss"], abs=1e-5)


class Totals(Classifier):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)[0]
        self.log_totals(loss)
        self.log("scaled", loss * len(batch[0]), on_step=False, on_epoch=True, reduce_fx="sum")
        return loss

    def log_totals(self, loss):
        for how in ("sum", "max", "min", "mean"):
            self.log(f"loss_{how}", loss, on_step=False, on_epoch=True, reduce_fx=how)


class ManualTotals(Totals):
    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)[0]
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        self.optimizers().step()
        self.log_totals(loss)


class SummedTotals(Totals):
    def loss(self, batch):
        scores = self.net(batch[0])
        return F.cross_entropy(scores, batch[1], reduction="sum"), scores

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)[0] * 0.1
        self.log_totals(loss)
        return loss

    def validation_step(self, batch, batch_idx):
        pass

    def loss_weight(self, batch):
        return "sum"


@pytest.mark.parametrize("module", [Totals, ManualTotals, SummedTotals])
def test_a_logged_loss_is_the_whole_batchs_under_any_reduction(trials, module):
    assert_as_plain(trials, module=module, batch_size=9, trainer={"max_epochs": 1})


class Quasi(Classifier):
    def training_step(self, batch, batch_idx):
        return self.loss(batch)[0]

    def configure_optimizers(self):
        trained = self.net[-1].parameters()
        return torch.optim.LBFGS(trained, 0.5, max_iter=3, line_search_fn="strong_wolfe")


def test_a_line_search_sees_the_whole_batchs_loss(trials):
    trainer = {"max_epochs": 2, "precision": "64-true"}
    assert_as_plain(trials, module=Quasi, trainer=trainer, batch_size=41)


def test_lazy_layers_are_refused(trials):
    def lazy(config):
        module = Classifier(config)
        module.net[0] = nn.LazyLinear(8)
        return module

    with pytest.raises(SettingsError, match="lazy layers"):
        trials.start(recipes.spec(lazy, workers=0)).rows(1)


def test_loaders_that_are_cut_in_different_proportions_are_refused(trials):
    def data(config):
        return {"long": DataLoader(TRAIN, 8), "short": DataLoader(TRAIN, 3)}

    with pytest.raises(SettingsError, match=r"different proportions.*drop_last"):
        trials.start(recipes.spec(recipes.TwoSets, data)).rows(1)


class Warming(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("shift", torch.zeros(()), persistent=False)

    def forward(self, inputs):
        if self.training:
            self.calls += 1
            self.shift += 0.01
        return inputs * min(1, self.calls / 10) + self.shift


class Curriculum(Classifier):
    def __init__(self, config):
        super().__init__(config)
        self.net.insert(1, Warming())
        self.register_buffer("gain", torch.ones(()), persistent=False)
        self.extra = 0
        self.batches = []

    def training_step(self, batch, batch_idx):
        self.batches.append(batch_idx)
        self.gain *= 0.95
        return self.loss(batch)[0] * self.gain.item()

    def on_train_epoch_end(self):
        self.log("batches", float(len(self.batches)))
        self.batches = []
        self.extra += 1

    def train_dataloader(self):
        return DataLoader(Subset(TRAIN, range(16 + 4 * self.current_epoch + self.extra)), 8)

    def val_dataloader(self):
        return DataLoader(Subset(VALIDATION, range(9 + self.current_epoch + self.extra)), 5)


@pytest.mark.parametrize(("every", "interval", "workers"), [(0, 1.0, 0), (1, 2, 0), (2, 1.0, 2)])
def test_loaders_that_follow_the_epoch_and_layers_that_count(trials, every, interval, workers):
    trainer = {"max_epochs": 4, "reload_dataloaders_every_n_epochs": every}
    trainer["val_check_interval"] = interval
    module, _ = recipes.plain(Curriculum, None, trainer)
    assert_resumed_equals_unbroken(trials, recipes.spec(Curriculum, None, trainer, workers))
    toys.assert_close(trials.weights(), module)


class Growing(L.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.size = 0

    def train_dataloader(self):
        self.size += 10
        return DataLoader(Subset(TRAIN, range(self.size)), 10)


def test_a_data_module_that_counts_its_reloads(trials):
    trainer = {"max_epochs": 4, "reload_dataloaders_every_n_epochs": 1}
    spec = recipes.spec(data=lambda _: Growing(), trainer=trainer, workers=0)
    rows = assert_resumed_equals_unbroken(trials, spec)
    assert [row["train_samples"] for row in rows] == [10, 20, 30, 40]


class Patient(callbacks.EarlyStopping):
    def __init__(self):
        super().__init__("val_loss")
        self.epochs = []

    def on_train_epoch_start(self, trainer, module):
        self.epochs.append(trainer.current_epoch)
        module.log("epochs_seen", float(len(self.epochs)))


def test_a_callback_with_values_that_its_inherited_state_dict_leaves_out(trials):
    spec = recipes.spec(trainer=lambda _: {"max_epochs": 3, "callbacks": [Patient()]}, workers=0)
    assert assert_resumed_equals_unbroken(trials, spec)[-1]["epochs_seen"] == 3


def pruning(config):
    lottery = config.get("lottery", False)
    pruner = callbacks.ModelPruning(
        "l1_unstructured", amount=0.2, use_lottery_ticket_hypothesis=lottery
    )
    return {"max_epochs": 3, "callbacks": [pruner]}


@pytest.mark.parametrize(("lottery", "workers"), [(False, 0), (True, 2)])
def test_pruning_goes_on_after_a_pause(trials, lottery, workers):
    module, _ = recipes.plain(trainer=pruning, lottery=lottery)
    assert_resumed_equals_unbroken(
        trials, recipes.spec(trainer=pruning, workers=workers, lottery=lottery)
    )
    toys.assert_close(trials.weights(), module)


class Shrinking(L.Callback):
    def on_train_epoch_end(self, trainer, module):
        module.net[1].weight.data *= 0.5


@pytest.mark.parametrize(
    "trainer",
    [
        pruning,
        lambda _: {"max_epochs": 2, "callbacks": [callbacks.EMAWeightAveraging(decay=0.8)]},
        lambda _: {"max_epochs": 3, "callbacks": [callbacks.StochasticWeightAveraging(0.1, 1)]},
        lambda _: {"max_epochs": 2, "callbacks": [Shrinking()]},
        {"max_epochs": 3, "check_val_every_n_epoch": 2},
    ],
    ids=["pruning", "average", "SWA", "frozen weights", "steps after the last validation"],
)
def test_each_checkpoint_gives_the_weights_that_were_scored(trials, trainer, tmp_path):
    spec = recipes.spec(trainer=trainer, workers=0)
    for row, module in scored_models(trials, spec, Classifier, tmp_path):
        exported = copy.deepcopy(module)
        exported.load_state_dict(torch.load(tmp_path / "lightning.ckpt")["state_dict"])
        for each in (module, exported):
            loss = each.loss(VALIDATION.tensors)[0].item()
            assert loss == pytest.approx(row["val_loss"], abs=1e-5)


class Annealed(Classifier):
    def __init__(self, config):
        super().__init__(config)
        self.temperature = 4.0

    def on_train_epoch_start(self):
        self.temperature /= 2

    def loss(self, batch):
        scores = self.net(batch[0]) / self.temperature
        return F.cross_entropy(scores, batch[1]), scores


def test_the_model_of_a_checkpoint_has_the_attributes_that_training_changed(trials, tmp_path):
    for row, module in scored_models(trials, recipes.spec(Annealed, workers=0), Annealed, tmp_path):
        assert module.loss(VALIDATION.tensors)[0].item() == pytest.approx(row["val_loss"], abs=1e-5)

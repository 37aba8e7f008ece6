"""What cannot work in a Lightning trial is refused by name."""

import pytest
from lightning.pytorch import callbacks, plugins, strategies
from torch.utils.data import DataLoader, DistributedSampler

from tests import toys
from tests.frameworks.lightning import recipes
from tests.frameworks.lightning.recipes import TRAIN, Classifier
from tune_sgd import SettingsError

pytestmark = pytest.mark.frameworks


class Iterating(Classifier):
    def training_step(self, dataloader_iter):
        pass


class Computing(Classifier):
    def validation_step(self, batch, batch_idx):
        self.val_f1.update(self.net(batch[0]), batch[1])
        self.log("val_f1", self.val_f1.compute())


class Gathering(Classifier):
    def training_step(self, batch, batch_idx):
        self.all_gather(batch[0])[self.global_rank]
        return self.loss(batch)[0]


class Parting(Classifier):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if self.global_rank else None


class Unbounded(Classifier):
    def loss_weight(self, batch):
        return float("inf")


def sampled(config):
    return DataLoader(TRAIN, sampler=DistributedSampler(TRAIN))


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"trainer": {"strategy": "deepspeed"}}, "strategy='deepspeed' cannot"),
        ({"trainer": lambda _: {"strategy": strategies.FSDPStrategy()}}, "strategy=.*FSDP"),
        ({"trainer": {"devices": 4}}, "devices=4 cannot.*num_workers"),
        ({"trainer": {"num_nodes": 2}}, "num_nodes=2 cannot"),
        ({"trainer": {"accelerator": "gpu"}}, "accelerator='gpu' cannot.*use_gpu"),
        ({"trainer": {"plugins": [plugins.TorchCheckpointIO()]}}, "plugins=.*CheckpointIO"),
        ({"trainer": {"val_check_interval": "00:00:01:00"}}, "clocks differ"),
        ({"trainer": {"epochs": 3}}, "epochs=3 cannot.*no such keyword"),
        ({"module": toys.mlp}, "returned a Sequential. Expected a LightningModule"),
        ({"module": lambda config: Classifier}, "the class Classifier. Return an instance"),
        ({"settings": {"max_epochs": 2}}, "max_epochs=2 is not a setting.*inside trainer_config"),
        ({"module": Iterating}, "takes dataloader_iter"),
        (
            {"module": Computing, "settings": {"shard_validation": True}},
            "test_mistakes.py.*compute.*shard_validation=False",
        ),
        ({"module": Gathering, "batch_size": 9}, r"one shape.*\(5, 4\), \(4, 4\)"),
        ({"module": Parting}, "parted ways"),
        ({"module": Unbounded}, "Unbounded.loss_weight returned inf"),
        ({"data": lambda config: TRAIN}, "is a TensorDataset, but only a DataLoader"),
        ({"data": lambda config: [*recipes.loaders(config)]}, r"tuple \(train, validation\)"),
        ({"data": sampled}, "DistributedSampler"),
    ],
)
def test_refusals(trials, recipe, message):
    with pytest.raises(SettingsError, match=message):
        trials.start(recipes.spec(**recipe)).rows(1)


class Drawing(Classifier):
    def on_validation_epoch_end(self):
        self.logger.experiment.add_image("sample", None)
        self.logger.log_metrics({"direct": 3})
        if self.trainer.is_global_zero:
            self.log("on_first", 4.0, rank_zero_only=True)


def test_habits_of_a_script_for_ddp_work(trials, tmp_path):
    def trainer(config):
        own = [callbacks.LearningRateMonitor("step"), callbacks.ModelCheckpoint(tmp_path)]
        return {
            "strategy": "ddp",
            "devices": 2,
            "accelerator": "cpu",
            "callbacks": own,
            "log_every_n_steps": 1,
            "max_epochs": 1,
        }

    (row,) = trials.start(recipes.spec(Drawing, trainer=trainer)).rows()
    assert (row["direct"], row["on_first"], row["lr-SGD"]) == (3, 4, pytest.approx(row["lr"]))
    assert [path.name for path in tmp_path.iterdir()] == ["epoch=0-step=5.ckpt"]


class Printing(callbacks.Callback):
    def on_train_epoch_end(self, trainer, module):
        if trainer.is_global_zero:
            print(trainer.callback_metrics)


@pytest.mark.parametrize("reader", [callbacks.TQDMProgressBar, Printing])
def test_the_first_rank_alone_may_read_the_metrics(trials, reader):
    recipe = {"trainer": lambda config: {"max_epochs": 1, "callbacks": [reader()]}}
    (row,) = trials.start(recipes.spec(**recipe, settings={"timeout_s": 10})).rows()
    _, (expected,) = recipes.plain(trainer={"max_epochs": 1})
    assert row["train_acc_epoch"] == pytest.approx(expected["train_acc_epoch"])


@pytest.mark.parametrize(
    "name",
    [
        "_EvaluationLoop._store_dataloader_outputs",
        "_EvaluationLoop._is_sequential",
        "_TrainingEpochLoop._broadcast_sigterm_tensor",
    ],
)
def test_a_private_name_that_is_gone_is_named(trials, monkeypatch, name):
    monkeypatch.delattr(f"lightning.pytorch.loops.{name}")
    with pytest.raises(SettingsError, match=rf"no .*{name.split('.')[1]}.*install lightning"):
        trials.start(recipes.spec(workers=0)).rows(1)


def test_a_lightning_without_the_barrier_that_seeds_is_refused(trials, monkeypatch):
    monkeypatch.setattr("lightning.pytorch.trainer.call._call_setup_hook", lambda trainer: None)
    with pytest.raises(SettingsError, match=r"no 'post_setup' barrier.*install lightning"):
        trials.start(recipes.spec(workers=0)).rows(1)

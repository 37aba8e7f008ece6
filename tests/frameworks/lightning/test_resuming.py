"""A Lightning trial that is paused, mutated, reused or diverged."""

import math
import os

import lightning as L
import numpy as np
import pytest
import torch
from lightning.pytorch import callbacks
from torch.utils.data import DataLoader, Subset

from tests import toys
from tests.frameworks.lightning import recipes
from tests.frameworks.lightning.recipes import Classifier
from tests.trials import assert_resumed_equals_unbroken
from tune_sgd import CheckpointError
from tune_sgd.utils.metrics import NOTHING_NEW

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore")]


class Tally(L.Callback):
    """It has no state_dict."""

    def __init__(self):
        self.calls = {"epoch_start": 0, "epoch_end": 0, "batch": 0}

    def on_train_epoch_start(self, trainer, module):
        self.calls["epoch_start"] += 1

    def on_train_batch_end(self, trainer, module, *_):
        self.calls["batch"] += 1
        module.log_dict({f"train_{key}_calls": float(n) for key, n in self.calls.items()})

    def on_train_epoch_end(self, trainer, module):
        self.calls["epoch_end"] += 1


class Listing(Classifier):
    def on_train_epoch_start(self):
        self.losses = []

    def training_step(self, batch, batch_idx):
        self.losses.append((loss := super().training_step(batch, batch_idx)).detach())
        return loss

    def on_train_epoch_end(self):
        self.log("train_listed", torch.stack(self.losses).mean())


@pytest.mark.parametrize(
    "keywords",
    [
        {"max_epochs": 3},
        {"max_epochs": 2, "val_check_interval": 2, "accumulate_grad_batches": 3},
        {"max_steps": 12, "val_check_interval": 5, "check_val_every_n_epoch": None},
        {"max_epochs": 4, "check_val_every_n_epoch": 2, "reload_dataloaders_every_n_epochs": 1},
    ],
    ids=["epochs", "inside epochs", "steps", "reloading"],
)
def test_with_dropout_shuffling_and_subprocesses(trials, keywords):
    spec = recipes.spec(
        Listing,
        trainer=lambda config: {**keywords, "callbacks": [Tally()]},
        random=True,
        subprocesses=1,
        batch_size=9,
    )
    assert "train_listed" in assert_resumed_equals_unbroken(trials, spec)[-1]


def test_inside_a_stream_and_a_cycle(trials):
    def stream(config):
        return DataLoader(toys.Stream(recipes.Noisy()), 9), recipes.loaders(config)[1]

    def cycle(config):
        return recipes.two_sets(config), recipes.loaders(config)[1]

    trainer = {"max_epochs": 2, "val_check_interval": 2}
    assert_resumed_equals_unbroken(trials, recipes.spec(data=stream, trainer=trainer))
    assert_resumed_equals_unbroken(trials, recipes.spec(recipes.TwoSets, cycle, trainer))


def test_manual_optimization(trials):
    assert_resumed_equals_unbroken(trials, recipes.spec(recipes.Gan, None))


def stopping(config):
    stopper = callbacks.EarlyStopping("val_loss", min_delta=10, patience=config.get("patience", 5))
    return {"max_epochs": 30, "callbacks": [stopper]}


@pytest.mark.parametrize("monitor", ["val_loss", "train_loss_epoch"])
def test_early_stopping_and_a_plateau_keep_their_state(trials, monitor):
    module, expected = recipes.plain(trainer=stopping, plateau=monitor)
    rows = assert_resumed_equals_unbroken(trials, recipes.spec(trainer=stopping, plateau=monitor))
    assert len(rows) == len(expected) == 6
    assert rows[-1]["lr"] < rows[0]["lr"]
    toys.assert_close(trials.weights(), module)
    finished = trials.start(recipes.spec(trainer=stopping, plateau=monitor), trials.save()).rows()
    assert [(row["global_step"], row["val_loss"]) for row in finished] == [
        (30, rows[-1]["val_loss"])
    ]


def test_a_mutated_patience_takes_effect(trials):
    trials.start(recipes.spec(trainer=stopping)).rows(2)
    assert len(trials.start(recipes.spec(trainer=stopping, patience=2), trials.save()).rows()) == 1


@pytest.mark.parametrize(
    "averaging",
    [
        lambda: callbacks.StochasticWeightAveraging(0.05, swa_epoch_start=2, annealing_epochs=2),
        lambda: callbacks.EMAWeightAveraging(decay=0.8),
    ],
    ids=["swa", "ema"],
)
def test_weight_averaging(trials, averaging):
    recipe = {"trainer": lambda config: {"max_epochs": 4, "callbacks": [averaging()]}}
    module, _ = recipes.plain(**recipe)
    rows = assert_resumed_equals_unbroken(trials, recipes.spec(**recipe))
    toys.assert_close(trials.weights(), module)
    final_loss = module.loss(recipes.VALIDATION.tensors)[0].item()
    assert rows[-1]["val_loss"] == pytest.approx(final_loss, abs=1e-5)


def test_a_last_validation_with_no_step_before_it_is_a_result(trials):
    def trainer(config):
        stopper = L.pytorch.callbacks.EarlyStopping(
            "val_loss", min_delta=9, patience=2, check_on_train_epoch_end=False
        )
        every = {"accumulate_grad_batches": 5, "val_check_interval": 1}
        return {"max_epochs": 3, "callbacks": [stopper], **every}

    rows = trials.start(recipes.spec(trainer=trainer)).rows()
    assert [row["global_step"] for row in rows] == [0, 0, 0]
    assert not any(NOTHING_NEW in row for row in rows)


class Mutate(L.Callback):
    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            trainer.optimizers[0].param_groups[0].update(lr=0.4 * 6 / 20, weight_decay=0.1)
            trainer.lr_scheduler_configs[0].scheduler.base_lrs = [0.4]


def test_a_mutated_rate_and_decay_take_effect_at_once_under_a_warm_up(trials):
    module, _ = recipes.plain(trainer={"callbacks": [Mutate()]})
    trials.start(recipes.spec()).rows(1)
    rows = trials.start(recipes.spec(lr=0.4, weight_decay=0.1), trials.save()).rows()
    assert (rows[0]["lr"], rows[0]["weight_decay"]) == (pytest.approx(0.4 * 10 / 20), 0.1)
    toys.assert_close(trials.weights(), module)


def test_a_new_batch_size_and_worker_count_inside_an_epoch_skip_no_sample(trials):
    trainer = {"max_epochs": 1, "val_check_interval": 2}
    trials.start(recipes.spec(trainer=trainer)).rows(1)
    rows = trials.start(
        recipes.spec(trainer=trainer, batch_size=7, workers=3), trials.save()
    ).rows()
    assert (rows[-1]["train_seen"], rows[-1]["global_step"]) == (41, 2 + 3)


def test_no_seed_or_precision_is_left_for_the_next_trial(trials):
    def seeded(config):
        L.seed_everything(5, workers=True)
        return Classifier(config)

    def process():
        names = [name for name in os.environ if name.startswith(("PL_", "CUBLAS"))]
        return names, torch.are_deterministic_algorithms_enabled(), torch.get_default_dtype()

    def weights(spec):
        trials.start(spec).rows(1)
        return trials.weights()

    cold, before = weights(recipes.spec(random=True, batch_size=9)), trials.on_ranks(process)
    trainer = {"precision": "bf16-mixed", "deterministic": True}
    own = [
        weights(
            recipes.spec(seeded, trainer=trainer, settings={"seed": n}, random=True, batch_size=9)
        )
        for n in (1, 2)
    ]
    assert torch.equal(*own), "seed_everything decides, and not the trial's seed"
    weights(recipes.spec(Classifier, trainer={"precision": "64-true"}))
    assert torch.equal(weights(recipes.spec(random=True, batch_size=9)), cold)
    assert trials.on_ranks(process) == before


class Picky(Classifier):
    def validation_step(self, batch, batch_idx):
        assert self.net(batch[0]).isfinite().all(), "as scikit-learn's metrics do"
        super().validation_step(batch, batch_idx)


def test_a_diverged_trial_reports_the_worst_until_its_end(trials):
    rows = trials.start(recipes.spec(Picky, lr=1e38, weight_decay=1e5)).rows()
    seen = [(row["diverged"], row["val_loss"], row["val_f1"], row["epoch"]) for row in rows]
    assert seen == [(True, 1e30, 0, epoch) for epoch in (1, 2, 3)]


def test_a_key_that_was_not_logged_again_is_not_repeated(trials):
    trainer = {"max_epochs": 3, "val_check_interval": 2}
    rows = trials.start(recipes.spec(trainer=trainer)).rows()
    seen = [row.get("train_seen", math.nan) for row in rows]
    assert seen == pytest.approx([math.nan, math.nan, 41, math.nan, 41, math.nan, 41], nan_ok=True)


def test_a_split_with_no_seed_is_refused(trials):
    def data(config):
        order = np.random.default_rng().permutation(41).tolist()
        return [DataLoader(Subset(recipes.TRAIN, part), 10) for part in (order[:30], order[30:])]

    spec = recipes.spec(data=lambda config: tuple(data(config)), workers=0)
    trials.start(spec).rows(1)
    with pytest.raises(CheckpointError, match="data has changed"):
        trials.start(spec, trials.save())

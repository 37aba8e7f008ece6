"""On a restore, the checkpoint decides what was learned and the config the hyperparameters."""

import itertools

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from tests import toys
from tests.toys import PLAIN, assert_close, points, weights
from tune_sgd import CheckpointError, SettingsError, TrainingOperator

BATCHES = list(DataLoader(points(103), 6))


def step(model, optimizer, batch):
    optimizer.zero_grad()
    nn.functional.mse_loss(model(batch[0]), batch[1]).backward()
    optimizer.step()


def adam(model, config):
    betas = config.get("betas", (0.9, 0.999))
    return torch.optim.Adam(model.parameters(), 0.01, betas, weight_decay=config.get("decay", 0))


def grouped(model, config):
    groups = [
        {"params": model[0].parameters(), "lr": config["lr"] / 10},
        {"params": model[3].parameters()},
    ]
    return torch.optim.SGD(groups, lr=config["lr"], momentum=0.9)


def regrouped(model, config):
    layers = [model[3], model[0]] if config["split"] else [model]
    return torch.optim.SGD([{"params": layer.parameters()} for layer in layers], 0.05, 0.9)


def derived(model, config):
    return torch.optim.SGD(model.parameters(), config["lr"] * config["scale"] / 256, 0.9)


def test_the_next_update_is_that_of_the_new_rate_on_every_rank(trainer):
    donor, clone = (trainer(config={"lr": lr, "momentum": 0}, **PLAIN) for lr in (0.1, 0.01))
    donor.train(3)
    clone.load_state_dict(donor.state_dict())
    assert clone.train(1)["lr"] == 0.01
    model = donor.get_model()
    nn.functional.mse_loss(model(BATCHES[3][0]), BATCHES[3][1]).backward()
    by_hand = torch.cat([(p - 0.01 * p.grad).detach().flatten() for p in model.parameters()])
    assert_close(clone, by_hand.double(), tolerance=1e-7)


@pytest.mark.parametrize(
    ("optimizer_creator", "old", "new"),
    [
        (toys.sgd, {"lr": 0.1}, {"lr": 0.01}),
        (toys.sgd, {"momentum": 0.9}, {"momentum": 0.5}),
        (toys.sgd, {"momentum": 0.0}, {"momentum": 0.5}),
        (toys.sgd, {"weight_decay": 0.0}, {"weight_decay": 0.3}),
        (adam, {}, {"betas": (0.5, 0.6), "decay": 0.1}),
        (grouped, {"lr": 0.1}, {"lr": 0.02}),
        (regrouped, {"split": False}, {"split": True}),
        (derived, {"lr": 0.1, "scale": 64}, {"lr": 0.1, "scale": 256}),
    ],
)
def test_new_options_meet_the_donors_buffers(trainer, optimizer_creator, old, new):
    donor, clone = (
        trainer(config=c, optimizer_creator=optimizer_creator, **PLAIN) for c in (old, new)
    )
    donor.train(5)
    clone.load_state_dict(donor.state_dict())
    result = clone.train(5)

    model = toys.initial()
    before, after = optimizer_creator(model, old), optimizer_creator(model, new)
    after.state = before.state
    for index, batch in enumerate(BATCHES[:10]):
        step(model, before if index < 5 else after, batch)
    assert_close(clone, model)
    first = after.param_groups[0]
    assert (result["lr"], result["weight_decay"]) == (first["lr"], first["weight_decay"])
    assert result.get("momentum") == first.get("momentum")


def test_an_option_that_needs_more_state_can_be_switched_on(trainer):
    def rmsprop(model, config):
        return torch.optim.RMSprop(model.parameters(), momentum=config["momentum"])

    donor, clone = (trainer(0, optimizer_creator=rmsprop, config={"momentum": m}) for m in (0, 0.5))
    donor.train(2)
    clone.load_state_dict(donor.state_dict())
    assert clone.train(1)["momentum"] == 0.5


def sequential(optimizer, config):
    parts = [
        lr_scheduler.LinearLR(optimizer, 0.1, total_iters=4),
        lr_scheduler.ExponentialLR(optimizer, 0.9),
    ]
    return lr_scheduler.SequentialLR(optimizer, parts, [4])


SCHEDULERS = {
    "step": lambda o, c: lr_scheduler.StepLR(o, 2, 0.5),
    "warm-up": lambda o, c: lr_scheduler.LambdaLR(o, lambda n: min(1, n / c["warm_up"])),
    "cosine": lambda o, c: lr_scheduler.CosineAnnealingLR(o, 20, eta_min=0.005),
    "one cycle": lambda o, c: lr_scheduler.OneCycleLR(o, c["lr"], total_steps=20),
    "sequential": sequential,
}


def unbroken_rates(scheduler_creator, config):
    optimizer = toys.sgd(toys.mlp({}), config)
    scheduler, rates = scheduler_creator(optimizer, config), []
    for _ in range(15):
        rates.append((optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["momentum"]))
        optimizer.step()
        scheduler.step()
    return rates


@pytest.mark.parametrize("first_exploit", [0, 3])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_schedule_keeps_its_position_through_two_exploits(trainer, name, first_exploit):
    configs = [{"lr": 0.1, "warm_up": 10}, {"lr": 0.01, "warm_up": 6}, {"lr": 0.04, "warm_up": 12}]
    state = None
    for config, steps in zip(configs, itertools.pairwise([0, first_exploit, 9, 15]), strict=True):
        run = trainer(
            0, config=config, scheduler_creator=SCHEDULERS[name], scheduler_step_freq="batch"
        )
        if state:
            run.load_state_dict(state)
        results = [run.train(1) for _ in range(*steps)]
        assert [(r["lr"], r["momentum"]) for r in results] == unbroken_rates(
            SCHEDULERS[name], config
        )[slice(*steps)]
        state = run.state_dict()


def test_a_plateaus_cuts_and_patience_carry_over(trainer):
    def make(lr):
        return trainer(
            0,
            config={"lr": lr},
            scheduler_creator=lambda o, _: lr_scheduler.ReduceLROnPlateau(
                o, factor=0.5, patience=1
            ),
            scheduler_step_freq="manual",
        )

    first, second, third = make(0.1), make(0.01), make(0.04)
    for _ in range(4):  # The best, one bad, a cut, one bad.
        first.update_scheduler(1.0)
    second.load_state_dict(first.state_dict())
    assert second.train(1)["lr"] == pytest.approx(0.005)
    second.update_scheduler(1.0)
    assert second.train(1)["lr"] == pytest.approx(0.0025)
    third.load_state_dict(second.state_dict())
    assert third.train(1)["lr"] == pytest.approx(0.01)


def test_rates_set_by_hand_and_steps_with_arguments_are_replayed(trainer):
    class ByHand(TrainingOperator):
        def train_batch(self, batch, batch_info):
            if self.global_step == 2:
                self.optimizer.param_groups[0]["lr"] *= 0.1
            metrics = super().train_batch(batch, batch_info)
            if self.config["restarts"]:
                self.scheduler.step(self.global_step / 2)
            else:
                self.scheduler.step()
            return metrics

    def scheduler(optimizer, config):
        if config["restarts"]:
            return lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 3)
        return lr_scheduler.ExponentialLR(optimizer, 0.9)

    shared = {
        "scheduler_creator": scheduler,
        "scheduler_step_freq": "manual",
        "training_operator_cls": ByHand,
    }
    for restarts in (False, True):
        donor, clone, whole = (
            trainer(0, config={"lr": lr, "restarts": restarts}, **shared)
            for lr in (0.1, 0.02, 0.02)
        )
        donor.train(5), whole.train(5)
        clone.load_state_dict(donor.state_dict())
        for _ in range(2):
            assert clone.train(1)["lr"] == pytest.approx(whole.train(1)["lr"])


def test_a_scheduler_that_the_donor_lacked_starts_at_the_runs_position(trainer):
    donor = trainer(0)
    donor.train(4)
    clone = trainer(0, scheduler_creator=SCHEDULERS["step"], scheduler_step_freq="batch")
    clone.load_state_dict(donor.state_dict())
    assert clone.train(1)["lr"] == 0.05 / 4


def test_a_schedule_that_is_too_short_is_refused_and_changes_nothing(trainer):
    def make(length):
        return trainer(
            0,
            config={"length": length},
            scheduler_creator=lambda o, c: lr_scheduler.OneCycleLR(o, 0.1, c["length"]),
            scheduler_step_freq="batch",
        )

    donor, clone, untouched = make(20), make(6), make(6)
    donor.train(10), clone.train(2), untouched.train(2)
    with pytest.raises(CheckpointError, match="cannot take the 10 steps"):
        clone.load_state_dict(donor.state_dict())
    assert toys.scores(clone.train(3)) == toys.scores(untouched.train(3))
    assert_close(clone, weights(untouched), tolerance=0)


def test_dropout_loss_and_data_follow_the_new_config(trainer):
    def make(**config):
        return trainer(
            0,
            config=config,
            loss_creator=lambda c: nn.HuberLoss(delta=c["delta"]),
            data_creator=lambda c: points(c["count"]),
            data_keys=["count"],
        )

    donor, clone = make(dropout=0.5, delta=1.0, count=40), make(dropout=0.1, delta=0.2, count=50)
    donor.train()
    clone.load_state_dict(donor.state_dict())
    assert clone.apply_all_operators(lambda op: (op.model[2].p, op.criterion.delta)) == [(0.1, 0.2)]
    assert clone.train()["train_samples"] == 50


def test_a_batch_size_cannot_mutate_under_a_batch_sampler(trainer):
    with pytest.raises(SettingsError, match="batch_size=8 cannot take effect"):
        trainer(0, dataloader_config={"batch_sampler": [[0, 1], [2]]}, config={"batch_size": 8})


@pytest.mark.parametrize("config", [{}, {"forces a replay": nn.Tanh}])
def test_groups_that_an_operator_adds_come_back(trainer, config):
    class Thawing(TrainingOperator):
        def thaw(self):
            self.optimizer.add_param_group({"params": self.model[0].parameters(), "lr": 0.01})

        def train_batch(self, batch, batch_info):
            if self.global_step == 2:
                self.thaw()
            self.model.zero_grad()
            return super().train_batch(batch, batch_info)

    class Restoring(Thawing):
        def load_state_dict(self, state):
            self.thaw()

    head = {"optimizer_creator": lambda model, config: toys.sgd(model[3], config)}
    decay = {"scheduler_creator": SCHEDULERS["step"], "scheduler_step_freq": "batch"}
    head |= decay | {"config": config}
    whole, second = (trainer(training_operator_cls=Restoring, **head) for _ in range(2))
    whole.train(4)
    with pytest.raises(CheckpointError, match="add them again"):
        trainer(0, training_operator_cls=Thawing, **head).load_state_dict(whole.state_dict())
    second.load_state_dict(whole.state_dict())
    assert toys.scores(second.train(3)) == toys.scores(whole.train(3))
    assert_close(second, weights(whole), tolerance=0)

"""One worker against several. Each verdict's oracle is what the loss is, by its mathematics."""

import functools
import random
import re
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, normalize
from torch.utils.data import DataLoader, Dataset

from tests.checks import well_known
from tests.checks.loops import TRAIN, VALIDATION, finding, loop, mean_loss, prepared, step
from tune_sgd.checks.running import ALL, run_check
from tune_sgd.checks.search import Search


def over_a_constant(model, x, y):
    return cross_entropy(model(x), y, reduction="sum") / 12


def mean_plus_sum(model, x, y):
    return cross_entropy(out := model(x), y) + 0.05 * out.square().sum()


def dice(model, x, y):
    p = model(x).softmax(1)[:, 1]
    return 1 - (2 * (p * y).sum() + 1) / (p.sum() + y.sum() + 1)


def contrastive(model, x, y):
    first, second = normalize(model(x)), normalize(model(x + torch.randn_like(x)))
    return cross_entropy(first @ second.T / 0.2, torch.arange(len(x)))


def selected(model, x, y):
    return cross_entropy(model(x), y, reduction="none")[x[:, 1] > -0.5].mean()


def gradient_penalty(model, x, y):
    loss = cross_entropy(model(x), y)
    slopes = torch.autograd.grad(loss, model.parameters(), create_graph=True)
    return loss + sum(each.square().sum() for each in slopes)


@pytest.mark.parametrize(
    ("loss", "words"),
    [
        (over_a_constant, r"by 50.0%. The loss comes from .*/ 12`. It looks like a sum.*'sum'"),
        (mean_plus_sum, r"out.square\(\).sum\(\).*Make each sum over samples a mean"),
        (dice, "dice loss does, gather"),
        (contrastive, "contrastive"),
        (selected, r"tell trial.loss_weight\(n\) what the loss is a mean over"),
        (gradient_penalty, r"At test_workers.py:\d+, `slopes = .* autograd.grad gives"),
    ],
)
def test_a_loss_that_is_no_mean_over_samples_shows_through_dropout_and_batch_norm(
    trials, loss, words
):
    found = finding(trials.of(loop(loss)), "workers")
    assert found.outcome == "differs"
    assert re.search(words, found.detail), found.detail


def test_a_masked_mean_learns_what_it_does_on_one_worker(trials):
    def weights(workers):
        trials.of(loop(masked, make=lambda: nn.Linear(6, 2)), workers).rows()
        return trials.weights()

    torch.testing.assert_close(weights(5), weights(0))


def test_clipping_does_not_hide_a_summed_loss(trials):
    def train(config, trial):
        model, optimizer, loader = prepared(config, trial)
        for _, (x, y) in trial.steps(9, loader):
            optimizer.zero_grad()
            over_a_constant(model, x, y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
            optimizer.step()

    assert "a sum over the batch" in finding(trials.of(train), "workers").detail


def test_a_model_that_sees_its_padding_is_told_so(trials):
    def train(config, trial):
        model = nn.EmbeddingBag(20, 2)
        loader = DataLoader(well_known.sentences(40, 0), 4, collate_fn=well_known.padded)
        model, optimizer, loader = trial.prepare(model, torch.optim.SGD(model.parameters()), loader)
        for _, tokens in trial.steps(9, loader):
            step(optimizer, model(tokens).square().mean())

    assert "mask or pack the padding" in finding(trials.of(train), "workers").detail


def test_a_hook_that_clamps_each_ranks_gradient(trials):
    def make():
        model = nn.Linear(6, 2)
        model.weight.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))
        return model

    assert finding(trials.of(loop(make=make)), "workers").outcome == "differs"


def test_updates_by_hand_are_compared_too(trials):
    def train(config, trial):
        model, loader = trial.prepare(nn.Linear(6, 2), DataLoader(TRAIN, 12))
        for _ in trial.epochs(2):
            for x, y in loader:
                config["loss"](model, x, y).backward()
                for parameter in model.parameters():
                    parameter.data -= 0.1 * parameter.grad
                    parameter.grad = None
            trial.report(loss=0)

    assert finding(trials.of(train, loss=mean_loss), "workers").outcome == "same"
    assert finding(trials.of(train, loss=over_a_constant), "workers").outcome == "differs"


@pytest.mark.parametrize(("length", "outcome"), [("own", "same"), ("whole", "differs")])
def test_a_training_total_over_a_length(trials, length, outcome):
    def train(config, trial):
        model, optimizer, loader = prepared(config, trial)
        for _ in trial.epochs(2):
            hits = 0
            for x, y in loader:
                step(optimizer, cross_entropy(out := model(x), y))
                hits += (out.argmax(1) == y).sum().item()
            samples = len(loader.dataset if length == "own" else TRAIN)
            trial.report(train_accuracy=hits / samples, n=trial.world_size, draw=random.random())

    found = finding(trials.of(train), "workers")
    assert found.outcome == outcome
    assert ("trial.report(train_accuracy=" in found.detail) == (outcome == "differs")


@pytest.mark.parametrize(("is_split", "outcome"), [(False, "same"), (True, "differs")])
def test_a_score_that_is_no_mean_on_split_validation(trials, is_split, outcome):
    def train(config, trial):
        model, _, loader = prepared(config, trial)
        validation = trial.prepare_eval(DataLoader(VALIDATION, 10))
        for _ in trial.epochs(2):
            for _ in loader:
                pass
            worst = max(model.eval()(x).max().item() for x, _ in validation)
            trial.report(val_worst=worst)

    found = finding(trials.of(train, settings={"shard_validation": is_split}), "workers")
    assert found.outcome == outcome
    assert ("shard_validation=False" in found.detail) == is_split


def mixup(partner):
    def loss(model, x, y):
        share, other = np.random.beta(1, 1), partner(len(x))
        out = model(share * x + (1 - share) * x[other])
        return share * cross_entropy(out, y) + (1 - share) * cross_entropy(out, y[other])

    return loss


def noisy(noise):
    return lambda model, x, y: cross_entropy(model(x + noise(x).float()), y)


def masked(model, x, y):
    mask = x[:, 1] > -0.5
    return (cross_entropy(model(x), y, reduction="none") * mask).sum() / mask.sum().clamp(min=1)


GOOD = {
    "mixup": mixup(torch.randperm),
    "mixup by numpy": mixup(np.random.permutation),
    "mixup by flipping": mixup(lambda n: torch.arange(n).flip(0)),
    "noise": noisy(torch.randn_like),
    "noise by feature": noisy(lambda x: torch.randn(6)),
    "noise, transposed": noisy(lambda x: torch.randn(6, len(x)).T),
    "noise by numpy": noisy(lambda x: torch.tensor(np.random.randn(*x.shape))),
    "unseeded noise": noisy(lambda x: torch.tensor(np.random.default_rng().normal(size=x.shape))),
    "gamma noise": noisy(lambda x: torch.distributions.Beta(x.abs() + 0.1, 1.0).sample()),
    "masked mean": masked,
    "reciprocal": lambda m, x, y: (
        (m(x)[:, 0] * x[:, 0].abs()).sum() * x[:, 0].abs().sum().reciprocal()
    ),
    "penalty": lambda m, x, y: (
        mean_loss(m, x, y) + sum(p.square().sum() for p in m.parameters()) / 2
    ),
}


@pytest.mark.parametrize("workers", [2, 5])
def test_good_losses_are_not_refused(trials, workers):
    outcomes = {name: finding(trials.of(loop(GOOD[name]), workers), "workers") for name in GOOD}
    assert not {name: each for name, each in outcomes.items() if each.outcome != "same"}


class Jittered(Dataset):
    def __init__(self, seed):
        self.generator = np.random.default_rng(seed)

    def __len__(self):
        return len(TRAIN)

    def __getitem__(self, index):
        x, y = TRAIN[index]
        return x + float(self.generator.normal()), y


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("comparison", ["workers", "pause"])
def test_augmentation_with_a_generator_of_its_own_is_chance(trials, seed, comparison):
    def train(config, trial):
        loop(data=Jittered(seed))(config, trial)

    assert finding(trials.of(train), comparison).outcome == "same"


@pytest.mark.parametrize("comparison", ["workers", "pause"])
@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_timing_of_any_name_is_no_difference_and_hides_none(trials, comparison, is_wrong):
    def train(config, trial):
        model, optimizer, loader = prepared(config, trial)
        state = type("Unsaved", (), {"epochs": 0})
        for _ in trial.epochs(4):
            start, total = time.monotonic(), 0.0
            for x, y in loader:
                # Each sample costs the same, and the first epoch of a process warms up.
                time.sleep(len(x) / (300 if state.epochs else 100))
                step(optimizer, loss := mean_loss(model, x, y))
                total += loss.item() * len(x)
            state.epochs += 1
            wrong = {"sentiment": total * state.epochs} if is_wrong else {}
            trial.report(took=round(time.monotonic() - start, 1), **wrong)

    found = finding(trials.of(train), comparison)
    assert (found.outcome, "'sentiment'" in found.detail) == (
        ("differs", True) if is_wrong else ("same", False)
    )


KINDS = ["resnet", "language_model", "gan", "vae", "contrastive"]


@pytest.mark.parametrize("kind", [*KINDS, pytest.param("lora", marks=pytest.mark.frameworks)])
def test_well_known_loops_pass_every_comparison(trials, kind):
    trials.of(getattr(well_known, kind), lr=0.003)
    findings = run_check(trials.session, ALL, Search({("lr",): [0.1]}), {"lr": 0.003})
    assert [each.outcome for each in findings] == ["same"] * 4, findings


@pytest.mark.parametrize(
    "train",
    [
        functools.partial(well_known.vae, reduce=lambda total, x: total),
        functools.partial(well_known.contrastive, gathers=False),
    ],
)
def test_their_usual_mistakes_show_through_noise_and_augmentation(trials, train):
    assert finding(trials.of(train, lr=0.003), "workers").outcome == "differs"


@pytest.mark.parametrize(("loss", "outcome"), [(mean_loss, "same"), (over_a_constant, "differs")])
def test_a_sharded_model_is_compared_with_a_whole_one(trials, loss, outcome):
    trials.of(loop(loss), settings={"strategy": "fsdp"})
    assert finding(trials, "workers").outcome == outcome


@pytest.mark.parametrize(("strategy", "outcome"), [("fsdp", "skipped"), ("ddp", "same")])
def test_a_large_sharded_model_is_never_put_on_one_worker(trials, monkeypatch, strategy, outcome):
    monkeypatch.setattr("tune_sgd.checks.workers._MOST_UNSHARDED_BYTES", -1)
    trials.of(loop(mean_loss), settings={"strategy": strategy})
    found = finding(trials, "workers")
    assert (found.outcome, found.is_missed) == (outcome, strategy == "fsdp")


def test_code_that_follows_the_worker_count_on_purpose_is_not_refused(trials):
    def train(config, trial):
        model = nn.Linear(6, 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1 * trial.world_size)
        size = 6 * trial.world_size if config["scales_batch"] else 12
        model, optimizer, loader = trial.prepare(model, optimizer, DataLoader(TRAIN, size))
        for _ in trial.epochs(2):
            for x, y in loader:
                step(optimizer, loss := mean_loss(model, x, y))
            trial.report(loss=loss)

    assert finding(trials.of(train, scales_batch=True), "workers").outcome == "skipped"
    assert finding(trials.of(train, scales_batch=False), "workers").outcome == "same"


def test_code_that_needs_its_whole_validation_set_is_rehearsed_on_it(trials):
    def train(config, trial):
        model, optimizer, loader = prepared(config, trial)
        validation = trial.prepare_eval(DataLoader(VALIDATION, 10))
        for _ in trial.epochs(2):
            for x, y in loader:
                step(optimizer, over_a_constant(model, x, y))
            scores = torch.cat([model(x) for x, _ in validation])
            trial.report(val_loss=cross_entropy(scores, VALIDATION.tensors[1]))

    assert finding(trials.of(train), "workers").outcome == "differs"


def test_the_trial_is_the_same_after_a_check(trials):
    def rows(is_checked):
        trials.of(well_known.resnet, lr=0.1)
        if is_checked:
            run_check(trials.session, ALL, Search({("lr",): [0.2]}), {"lr": 0.1})
        return [row["train_accuracy"] for row in trials.rows()], trials.weights().tolist()

    assert rows(is_checked=True) == rows(is_checked=False)

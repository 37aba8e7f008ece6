"""Each likely mistake gets a message that names its line."""

import itertools
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

from tests import toys
from tests.function import scripts
from tests.function.scripts import one_epoch, parts
from tune_sgd import CheckpointError, SettingsError, TrialContext, as_trainable

MISTAKES = {}


def refused_with(pattern):
    return lambda train: MISTAKES.setdefault(train.__name__, (train, pattern))[0]


@refused_with(r"rank 0 is at report\(\).*report\(score=1\).*rank 1 is at the end of an epoch")
def reports_on_one_rank(config, trial):
    for _ in trial.epochs(2):
        if trial.world_rank == 0:
            trial.report(score=1)


@refused_with(r"rank 0 is at the end of an epoch.*rank 1 is at the function's return")
def leaves_on_one_rank(config, trial):
    for _ in trial.epochs(2):
        trial.report(score=1)
        if trial.world_rank:
            break


@refused_with(r"rank 0 is at backward\(\) in epoch 0, step 1.*rank 1 is at .* step 2")
def skips_a_batch_on_one_rank(config, trial):
    model, optimizer, loader, _ = parts(config, trial)
    for step, batch in trial.steps(4, loader):
        if (step, trial.world_rank) != (1, 1):
            one_epoch(model, optimizer, [batch])


@refused_with(r"rank 0 is at an evaluation loop.*in loader")
def evaluates_on_one_rank(config, trial):
    model, *_, validation = parts(config, trial)
    for _ in trial.epochs(2):
        if trial.world_rank == 0:
            scripts.evaluate(model, validation)


@refused_with(r"different keys: \[\['rank_0'\], \['rank_1'\]\]")
def reports_other_keys(config, trial):
    trial.report({f"rank_{trial.world_rank}": 1})


@refused_with(r"scripts.py:\d+, `optimizer.step\(\)`: This SGD was not prepared")
def forgets_the_optimizer(config, trial):
    model, _, loader, _ = parts(config, trial)
    for _ in trial.epochs(2):
        one_epoch(model, toys.sgd(model, config), loader)


@refused_with(r"`scheduler`, a StepLR, changes in the loop but was not prepared")
def forgets_the_scheduler(config, trial):
    model, optimizer, loader, _ = parts(config, trial)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    for _ in trial.epochs(2):
        one_epoch(model, optimizer, loader)
        scheduler.step()
        trial.report(score=1)


@refused_with(r"no model")
def forgets_the_model(config, trial):
    trial.prepare(toys.sgd(toys.mlp({}), {}))
    list(trial.epochs(1))


@refused_with(r"optimizer.step\(\).*trial.epochs\(n\).*in place of range")
def counts_with_range(config, trial):
    one_epoch(*parts(config, trial)[:3])


@refused_with(r"reported again outside the trial's loop")
def reports_in_a_range(config, trial):
    for epoch in range(2):
        trial.report(score=epoch)


@refused_with(r"`trial.prepare\(toys.mlp\(config\)\)`: prepare comes after")
def prepares_late(config, trial):
    for _ in trial.epochs(2):
        trial.prepare(toys.mlp(config))


@refused_with(r"trial.steps\(2\).*one loop")
def loops_twice(config, trial):
    list(trial.epochs(2))
    list(trial.steps(2))


@refused_with(r"trial.prepare_eval")
def prepares_two_loaders(config, trial):
    trial.prepare(DataLoader(toys.points(4)), DataLoader(toys.points(4)))


@refused_with(r"cannot take a TensorDataset")
def prepares_a_dataset(config, trial):
    trial.prepare(toys.points(4))


@refused_with(r"returned without reporting")
def never_reports(config, trial):
    list(trial.epochs(2))


@refused_with(r"has not called trial.report.*give the loop its length")
def never_reports_and_never_ends(config, trial):
    list(trial.epochs())


@refused_with(r"trial.prepare\(nn.parallel.*in a DistributedDataParallel")
def wraps_first(config, trial):
    trial.prepare(nn.parallel.DistributedDataParallel(toys.mlp(config)))


@refused_with(r"in a DistributedDataParallel. Remove the line that wraps it")
def wraps_afterwards(config, trial):
    model = nn.parallel.DistributedDataParallel(trial.prepare(toys.mlp(config)))
    for _ in trial.epochs(1):
        model.train()


@refused_with(r"trial.gather\(target\).*inside an evaluation loop")
def gathers_each_batch(config, trial):
    for _, target in scripts.loaders(config, trial)[1]:
        trial.gather(target)


@refused_with(r"optimizer.step\(\).*no_sync")
def steps_under_no_sync(config, trial):
    model, optimizer, loader, _ = parts(config, trial)
    for _ in trial.epochs(1):
        with trial.no_sync():
            one_epoch(model, optimizer, loader)


@refused_with(r"reads the prepared loader ahead")
def reads_ahead(config, trial):
    model, optimizer, loader, _ = parts(config, trial)
    for _ in trial.epochs(1):
        one_epoch(model, optimizer, list(loader))


@refused_with(r"itertools.cycle")
def cycles_copies(config, trial):
    model, optimizer, loader, _ = parts(config, trial)
    batches = itertools.cycle(loader)
    for _ in trial.steps(9):
        one_epoch(model, optimizer, [next(batches)])


@refused_with(r"next\(batches\).*outlived its epoch")
def keeps_an_iterator(config, trial):
    model, optimizer, loader, _ = parts(config, trial)
    batches = iter(loader)
    for _ in trial.epochs(2):
        one_epoch(model, optimizer, [next(batches)])


@refused_with(r"this further pass reads all samples")
def takes_a_length_for_another_pass(config, trial):
    def score(loader):
        size = len(loader.dataset)
        return sum(len(target) for _, target in loader) / size

    model, optimizer, loader, _ = parts(config, trial)
    for _ in trial.epochs(1):
        one_epoch(model, optimizer, loader)
        score(loader)


@refused_with(r"no longer have the same weights")
def updates_without_backward(config, trial):
    model, _, loader, _ = parts(config, trial)
    for _, (inputs, _) in trial.steps(2, loader):
        model[0].bias.data += torch.autograd.grad(model(inputs).sum(), model[0].bias)[0]
        trial.report(score=1)


@refused_with(r"cannot be named 'done'. To end the trial, leave the loop")
def reports_done(config, trial):
    trial.report(done=True)


@refused_with(r"checkpoints are saved for you")
def reports_a_checkpoint(config, trial):
    trial.report({"score": 1}, checkpoint=object())


@refused_with(r"`tune.report.*Write trial.report")
def reports_to_tune(config, trial):
    from ray import tune

    tune.report({"score": 1})


@refused_with(r"`ray.train.report.*Write trial.report")
def reports_to_ray_train(config, trial):
    import ray.train

    ray.train.report({"score": 1})


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_refused(trials, name):
    train, pattern = MISTAKES[name]
    with pytest.raises(SettingsError, match=pattern):
        trials.of(train, settings={"shard_validation": train is gathers_each_batch or None}).rows()


def test_ranks_that_part_ways_on_gloo_do_not_hang(trials):
    with pytest.raises(SettingsError, match="parted ways"):
        trials.of(skips_a_batch_on_one_rank, 3, settings={"backend": "gloo"}).rows()


@pytest.mark.parametrize("train", [forgets_the_optimizer, prepares_late, keeps_an_iterator])
def test_a_plain_context_refuses_it_too_and_leaves_torch_as_it_was(train):
    with pytest.raises(SettingsError, match=MISTAKES[train.__name__][1]):
        train({}, TrialContext())
    toys.plain_training()


def test_state_that_a_checkpoint_cannot_hold_is_refused_at_once(trials):
    def train(config, trial):
        trial.state["best"] = toys.mlp(config)
        list(trial.epochs(1))

    with pytest.raises(CheckpointError, match=r"trial.state\['best'\] is a Sequential"):
        trials.of(train).rows()


class Stopper:
    def __init__(self, patience):
        self.patience, self.waited = patience, 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def with_stopper(config, trial):
    stopper = trial.prepare(Stopper(config["patience"]))
    for _ in trial.epochs(2):
        stopper.waited += 1
        trial.report(**vars(stopper))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("patience", [3, 5])
def test_a_prepared_object_follows_the_config_in_what_training_left_alone(trials, patience):
    trials.of(with_stopper, 0, patience=3).rows(1)
    (row,) = trials.of(with_stopper, 0, trials.save(), patience=patience).rows()
    assert (row["patience"], row["waited"]) == (patience, 2)


def test_an_evaluation_by_samples_after_a_loss_over_tokens_gets_a_warning(trials):
    def train(config, trial):
        model, _, loader, validation = parts(config, trial)
        for _, (inputs, target) in trial.steps(3, loader):
            functional.cross_entropy(model(inputs), target, ignore_index=config["pad"]).backward()
        with warnings.catch_warnings(record=True) as caught:
            trial.report(**scripts.evaluate(model, validation))
        trial.report(said="".join(str(each.message) for each in caught))

    split = {"settings": {"shard_validation": True}}
    assert "trial.loss_weight(n)" in trials.of(train, pad=0, **split).rows()[0]["said"]
    assert trials.of(train, pad=-100, **split).rows()[0]["said"] == ""
    assert trials.of(train, pad=0).rows()[0]["said"] == ""


def test_bad_settings_are_refused_by_name():
    with pytest.raises(SettingsError, match=r"train\(config, trial\)"):
        as_trainable(lambda config: None)
    with pytest.raises(SettingsError, match="precision='bf16' is not a setting here"):
        as_trainable(scripts.ordinary, precision="bf16")
    with pytest.raises(SettingsError, match="worst="):
        as_trainable(scripts.ordinary, worst={"r2": float("nan")})

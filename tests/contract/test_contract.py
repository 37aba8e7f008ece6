"""The promises that every runner keeps."""

import gc
import math
import os
import threading

import psutil
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests import toys
from tests.contract import subjects
from tune_sgd import SettingsError
from tune_sgd.checkpoint import file as checkpoint
from tune_sgd.settings.spec import TrialInfo

pytestmark = pytest.mark.parametrize("subject", subjects.SUBJECTS)
#: Results fall inside epochs, which have 4 steps.
PLAIN = {"interval": 3}
RANDOM = {"interval": 3, "random": True}


def oracle(rates):
    """Plain PyTorch, for a step at each of these base rates."""
    model = toys.initial(subjects.model)
    start, optimizer = toys.flat(model), toys.sgd(model, {})
    batches = list(DataLoader(subjects.DATA, 12))
    for step, rate in enumerate(rates):
        inputs, target = batches[step % len(batches)]
        optimizer.param_groups[0]["lr"] = rate * 0.9**step
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), target).backward()
        optimizer.step()
    assert (toys.flat(model) - start).abs().max() > 1e-3
    return model


def after(trials, results):
    assert len(trials.rows(results)) == results
    return trials.weights()


def held():
    """What a trial could leave behind in its replica."""
    gc.collect()
    models = sum(type(each) is subjects.Mortal for each in gc.get_objects())
    return models, threading.active_count(), len(psutil.Process().children())


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_any_worker_count_learns_what_plain_pytorch_does(trials, subject, workers):
    got = after(trials.start(subject(PLAIN, num_workers=workers)), 3)
    toys.assert_close(got, oracle([0.05] * 9))


@pytest.mark.parametrize("interval", [3, 4])
def test_resumed_equals_unbroken(trials, subject, interval):
    spec = subject(RANDOM | {"interval": interval})
    unbroken = after(trials.start(spec), 3)
    trials.start(spec).rows(1)
    trials.start(spec, trials.save()).rows(1)
    assert torch.equal(after(trials.start(spec, trials.save()), 1), unbroken)


def test_growing_and_giving_back_change_nothing(growing, subject):
    if subject is subjects.composer:
        with pytest.raises(SettingsError, match="batch is per device"):
            subject(PLAIN, max_workers=3)
        return
    if subject in (subjects.sharded_operator, subjects.sharded_function):
        with pytest.raises(SettingsError, match="cannot be used with max_workers"):
            subject(PLAIN, max_workers=3)
        return
    growing.start(subject(PLAIN, num_workers=1, max_workers=3))
    assert growing.sizes(2, 2, 0) == [1, 3, 1]
    toys.assert_close(growing.weights(), oracle([0.05] * 9))


def test_a_mutated_rate_takes_effect_under_a_scheduler(trials, subject):
    trials.start(subject(PLAIN)).rows(1)
    got = after(trials.start(subject(PLAIN | {"lr": 0.2}), trials.save()), 2)
    toys.assert_close(got, oracle([0.05] * 3 + [0.2] * 6))


def test_a_run_resumes_without_its_frozen_weights(trials, subject):
    if subject in (subjects.composer, subjects.lightning):
        with pytest.raises(SettingsError, match="checkpoint_frozen=False is not a setting here"):
            subject(PLAIN, checkpoint_frozen=False)
        return
    trials.start(subject(PLAIN, checkpoint_frozen=False)).rows(1)
    (weights,) = checkpoint.read(saved := trials.save())["models"]
    assert [name[-6:] for name in weights] == [*["weight", "0.bias"], "weight", "4.bias", "frozen"]
    toys.assert_close(after(trials.start(subject(PLAIN), saved), 2), oracle([0.05] * 9))


@pytest.mark.parametrize(("mode", "worst"), [("min", 1e30), ("max", -1e30)])
def test_a_diverged_trial_is_the_worst_under_the_sweeps_mode(trials, subject, mode, worst):
    trial = TrialInfo("a", ".", {"train_loss": mode})
    spec = subject(PLAIN | {"lr": math.inf}, trial=trial)
    rows = trials.start(spec).rows(2)
    rows += trials.start(spec, trials.save()).rows(1)
    assert [(row["diverged"], row["train_loss"]) for row in rows] == [(True, worst)] * 3
    assert [row["global_step"] for row in rows] == [3, 6, 9]


def test_warm_equals_cold(trials, subject):
    cold = after(trials.start(subject(RANDOM)), 2)
    pids = trials.on_ranks(os.getpid)
    other = after(trials.start(subject(RANDOM | {"lr": 0.3}, seed=1)), 1)
    assert torch.equal(after(trials.start(subject(RANDOM)), 2), cold)
    assert trials.on_ranks(os.getpid) == pids
    assert not torch.equal(other, cold)


def test_killed_equals_unbroken(trials, subject, tmp_path):
    unbroken = after(trials.start(subject(RANDOM)), 3)
    mortal = subject(RANDOM | {"proof": str(tmp_path / "killed")}, max_retries=1)
    assert torch.equal(after(trials.start(mortal), 3), unbroken)
    assert (tmp_path / "killed").exists()
    assert trials.session.restarts == 1


def test_stopped_trials_leave_nothing_in_their_replicas(trials, subject):
    def held_after_a_stop():
        trials.start(subject(RANDOM)).rows(1)
        assert all(models == 1 for models, _, _ in trials.on_ranks(held))
        trials.session.pool.call(lambda replica: replica.end_run())
        return trials.on_ranks(held)

    first = held_after_a_stop()
    assert [(models, children) for models, _, children in first] == [(0, 0)] * 2
    assert [held_after_a_stop() for _ in range(2)] == [first] * 2

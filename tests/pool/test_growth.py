"""max_workers on plain processes."""

import concurrent.futures
import os
import time
import warnings

import pytest
import torch
from torch import nn

from tests import faults, toys
from tests.trials import spec_of
from tune_sgd import TrainingOperator
from tune_sgd.errors import ReplicaError
from tune_sgd.pool.pace import Pace
from tune_sgd.runners.operator.settings import OperatorSettings


def operator_spec(**settings):
    usual = {"num_workers": 1, "max_workers": 4, "steps_per_iteration": 3}
    return spec_of(OperatorSettings, **toys.REGRESSION | usual | settings)


def noisy(config):
    return nn.Sequential(toys.batch_norm_mlp(config), nn.Dropout(0.2))


def test_a_trial_grows_and_shrinks_on_its_own_process_and_learns_the_same(growing, trials):
    settings = {"model_creator": noisy, "virtual_workers": 4}
    assert growing.start(operator_spec(**settings)).sizes(0, 0) == [1, 1]
    (process,) = growing.on_ranks(os.getpid)
    # 3 workers would run 4 virtual ones no faster than 2.
    assert growing.sizes(2, 2, 3, 3, 0, 1) == [2, 2, 4, 4, 1, 2]
    assert growing.on_ranks(os.getpid)[0] == process
    assert growing.lender.out == 1
    rows = trials.start(
        operator_spec(model_creator=noisy, num_workers=4, sync_batch_norm=False)
    ).rows(8)
    assert toys.scores(growing.results[-1]) == pytest.approx(toys.scores(rows[-1]), abs=1e-5)
    toys.assert_close(growing.weights(), trials.weights())


def test_a_trial_that_gets_no_faster_goes_back_and_aims_lower(growing):
    growing.seconds = {1: 3600, 2: 2000, 4: 3500}.get
    assert growing.start(operator_spec()).sizes(3, 3, 3, 3) == [1, 4, 2, 2]
    assert (len(growing.lender.lent), growing.lender.out) == (3, 1)


def test_a_short_trial_starts_no_replica(growing):
    growing.seconds = lambda size: 1e-4
    assert growing.start(operator_spec()).sizes(3, 3, 3) == [1, 1, 1]
    assert not growing.lender.lent


def test_growing_pays_once_the_trial_has_run_longer_than_a_start_and_its_builds():
    pace, verdicts = Pace(4, None), []
    for _ in range(4):
        pace.record(1, 3.0)
        verdicts.append(pace.pays(1, 2, start_s=4.0, build_s=1.0))
    assert verdicts == [False, False, True, True]
    assert not pace.pays(1, 2, start_s=11.0, build_s=1.0)
    pace.left = 2
    assert not pace.pays(1, 2, start_s=4.0, build_s=1.0)


def test_one_slow_iteration_after_growing_is_taken_for_a_warm_up():
    pace, sizes = Pace(4, None), []
    for size, seconds in [(1, 9), (1, 4), (4, 6), (4, 1), (4, 1), (4, 5), (4, 5)]:
        pace.record(size, seconds)
        sizes.append(pace.size_to_keep(size))
    assert sizes == [1, 1, 4, 4, 4, 4, 1]


def test_a_size_that_has_not_paid_is_tried_again_much_later():
    pace, ceilings = Pace(2, None), []
    for size in [1, 2, 1, 1, 1, 1]:
        pace.record(size, 1.0)
        pace.size_to_keep(size)
        ceilings.append(pace.most)
    assert ceilings == [2, 1, 1, 1, 1, 2]


def test_the_next_trial_starts_small_and_finds_the_borrowed_replicas_warm(growing):
    assert growing.start(operator_spec()).sizes(3, 3) == [1, 4]
    growing.session.begin(operator_spec(max_workers=2))
    growing.growth.begin()
    assert growing.sizes(3, 3) == [1, 2]
    assert (len(growing.lender.lent), growing.lender.out) == (3, 1)
    growing.growth.end()
    assert growing.lender.out == 0


def with_unused_layer(config):
    model = nn.Linear(4, 1)
    model.unused = nn.Linear(2, 2)
    return model


class Unsaveable(TrainingOperator):
    def state_dict(self):
        return {"lock": (each for each in ())}


def only_once(path):
    return lambda: path.touch(exist_ok=False)


@pytest.mark.parametrize("fault", ["unused", "unsaveable", "hook", "kill"])
def test_a_trial_that_cannot_grow_goes_on_as_it_was(growing, trials, tmp_path, caplog, fault):
    settings, cause = {
        "unused": ({"model_creator": with_unused_layer}, "got no gradient"),
        "unsaveable": ({"training_operator_cls": Unsaveable}, "state_dict"),
        "hook": ({"initialization_hook": only_once(tmp_path / "ran")}, "FileExistsError"),
        "kill": (faults.with_faults(tmp_path, ("train", 4, 1, "kill")), "died"),
    }[fault]
    assert growing.start(operator_spec(**settings, max_workers=2)).sizes(1, 1, 1) == [1, 1, 1]
    assert (len(growing.lender.lent), growing.lender.out) == (1, 0)
    assert cause in caplog.text
    settings.pop("initialization_hook", None)
    rows = trials.start(operator_spec(**settings)).rows(3)
    assert list(map(toys.scores, growing.results)) == list(map(toys.scores, rows))


def test_a_lost_borrowed_replica_is_not_waited_for(growing, tmp_path):
    faulty = faults.with_faults(tmp_path, ("train", 7, 2, "kill"))
    assert growing.start(operator_spec(**faulty, max_workers=3, max_retries=1)).sizes(2, 2, 2) == [
        1,
        3,
        2,
    ]
    assert growing.results[-1]["global_step"] == 9


def test_a_trial_that_fails_keeps_nothing(growing, tmp_path):
    faulty = faults.with_faults(tmp_path, ("train", 7, 0, "raise"))
    with pytest.raises(ReplicaError, match="a fault in the user's code"):
        growing.start(operator_spec(**faulty, max_workers=2)).sizes(1, 1, 1)
    assert (len(growing.lender.lent), growing.lender.out) == (1, 0)


class Mixup(TrainingOperator):
    def compute_loss(self, batch):
        return super().compute_loss([torch.rand(()) * each for each in batch])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"model_creator": toys.batch_norm_mlp}, "batch statistics (BatchNorm1d)"),
        ({"config": {"dropout": 0.1}}, "a random layer (Dropout)"),
        ({"training_operator_cls": Mixup}, "draws random numbers"),
        ({}, None),
        ({"model_creator": noisy, "virtual_workers": 4}, None),
        ({"model_creator": noisy, "max_workers": None}, None),
    ],
)
def test_a_result_that_depends_on_the_cluster_gets_one_warning(growing, settings, cause):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        growing.start(operator_spec(**settings)).sizes(0, 0)
    said = [str(each.message) for each in caught if "virtual_workers" in str(each.message)]
    assert [cause in each for each in said] == [True] * bool(cause)


def test_after_a_replica_has_found_no_room_none_is_borrowed_for_a_while(growing):
    growing.start(operator_spec()).sizes(0)
    standby = growing.growth._standby
    standby.borrow(1)
    (handle,) = growing.lender.lent
    handle.placed = concurrent.futures.Future()  # As Ray's, while it has no room for the actor.
    standby._starting[handle] = handle.placed, time.monotonic() - 60
    assert standby.ready(0) == 0
    standby.borrow(1)
    assert (len(standby), standby.failure) == (0, None)

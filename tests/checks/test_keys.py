import argparse
import copy

import pytest
import torch
import yaml

from tests.checks.loops import finding
from tune_sgd.checks.search import Search
from tune_sgd.runners.function.settings import FunctionSettings
from tune_sgd.runners.operator.settings import OperatorSettings

CONFIG = {"lr": 0.1, "kind": "adam", "adam": {"eps": 0.1}, "sgd": {"mu": 0.9}, "size_2": 8}


def outcome(trials, read, *path):
    def train(config, trial):
        for epoch in trial.epochs(9):
            read(config, epoch)
            trial.report(score=1)

    return finding(trials.of(train, 0, **CONFIG), "keys", {path: [0.5, 0.6]})


class Holder:
    def __init__(self, config):
        self.config = config

    def never_called_by_name(self):
        return self.config["size_2"]


@pytest.mark.parametrize(
    ("read", "path"),
    [
        (lambda config, epoch: config["lr"], ("lr",)),
        (lambda config, epoch: config["sgd"].get("mu"), ("sgd", "mu")),
        (lambda config, epoch: epoch == 8 and config["size_2"], ("size_2",)),
        (lambda config, epoch: epoch == 8 and dict(**config["sgd"]), ("sgd", "mu")),
        (lambda config, epoch: argparse.Namespace(**config), ("sgd", "mu")),
        (lambda config, epoch: copy.deepcopy(config), ("size_2",)),
        (lambda config, epoch: config[config["kind"]], ("sgd", "mu")),
        (lambda config, epoch: [config[f"size_{n}"] for n in range(2, epoch)], ("size_2",)),
        (lambda config, epoch: Holder(config), ("size_2",)),
    ],
)
def test_a_key_that_is_read_in_any_way_or_later(trials, read, path):
    assert outcome(trials, read, *path).outcome == "same"


@pytest.mark.parametrize(
    ("read", "path"),
    [
        (lambda config, epoch: config["kind"], ("size_2",)),
        (lambda config, epoch: config["sgd"].get("momentum", 0), ("sgd", "mu")),
        (lambda config, epoch: dict(**config["adam"]), ("sgd", "mu")),
        (lambda config, epoch: torch.optim.SGD([torch.ones(1)], lr=config.get("rate", 1)), ("lr",)),
    ],
)
def test_a_key_that_nothing_reads(trials, read, path):
    found = outcome(trials, read, *path)
    assert found.outcome == "differs"
    assert repr("/".join(path)) in found.detail


def test_the_message_names_what_the_code_asked_for(trials):
    detail = outcome(trials, lambda config, epoch: config.get("size", 1), "lr").detail
    assert "asks for 'size', which the config lacks" in detail


def test_code_that_needs_a_plain_dict_is_not_refused(trials):
    assert outcome(trials, lambda config, _: yaml.safe_dump(config), "lr").outcome == "skipped"


def test_settings_and_counts_of_repeats_need_no_reader():
    values = {"fold": [0, 1, 2], "repeat": [1, 2], "depth": [1, 2], "batch_size": [8, 16]}
    search = Search({(key,): each for key, each in values.items()} | {("tune_sgd", "seed"): [7]})
    assert search.keys_to_read(OperatorSettings) == [("depth",)]
    assert search.keys_to_read(FunctionSettings) == [("depth",), ("batch_size",)]

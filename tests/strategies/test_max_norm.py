"""An embedding with `max_norm` changes its weight in the forward pass."""

import pytest
from torch import nn

from tests import toys
from tests.contract.subjects import needs_fsdp
from tests.function import scripts
from tests.operator.test_exactness import OwnStep
from tests.quick_trainer import begin
from tune_sgd import SettingsError


class Binned(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.table = nn.Embedding(24, 4, max_norm=1.0)
        self.head = nn.Linear(4, 24 if config.get("tied") else config.get("outputs", 1))
        if config.get("tied"):
            self.head.weight = self.table.weight

    def forward(self, inputs):
        return self.head(self.table((inputs[:, 0] * 5 + 12).long().clamp(0, 23)))[:, :3]


def train(config, trial):
    model = Binned({"outputs": 3} | config)
    trial.prepare(model, optimizer := toys.sgd(model, {}))
    loader, validation = scripts.loaders(config, trial)
    for _ in trial.epochs(2):
        scripts.one_epoch(model, optimizer, loader)
        trial.report(**scripts.evaluate(model, validation))


def test_a_function_learns_what_one_process_does(trials):
    for splits in (False, True):
        trials.of(train, 3, settings={"shard_validation": splits}).rows()
        toys.assert_close(trials.weights(), scripts.untouched(train).modules[0])


def test_an_operator_learns_what_one_process_does(trainer):
    settings = toys.REGRESSION | toys.PLAIN | {"model_creator": Binned, "num_workers": 2}
    run = trainer(**settings)
    for more in ({}, {"strategy": "ps"}, {"training_operator_cls": OwnStep}):
        begin(run, **settings, **more).train()
        toys.assert_close(run, toys.plain_training(model_creator=Binned))


@pytest.mark.parametrize(
    "more", [{"tied": True}, pytest.param({"settings": {"strategy": "fsdp"}}, marks=needs_fsdp)]
)
def test_what_cannot_be_right_is_refused(trials, more):
    with pytest.raises(SettingsError, match="max_norm"):
        trials.of(train, **more).rows()

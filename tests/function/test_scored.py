"""`load_model` gives the weights that produced the score, whatever happened to them afterwards."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests import toys
from tests.contract.subjects import needs_fsdp
from tests.function import scripts
from tests.function.scripts import evaluate, one_epoch, parts
from tests.trials import spec_of
from tune_sgd import TrainingOperator, load_model
from tune_sgd.checkpoint.file import read
from tune_sgd.runners.operator.settings import OperatorSettings
from tune_sgd.settings.spec import TrialInfo

GOAL = {"trial": TrialInfo("a", ".", {"val_loss": "min"})}
VALIDATION = toys.points(23, 1, classes=3)


@torch.no_grad()
def loss_of(model):
    inputs, target = VALIDATION.tensors
    return functional.cross_entropy(model(inputs), target).item()


@contextlib.contextmanager
def halved(model):
    """As a moving average or a schedule-free optimizer swaps other weights in."""
    for parameter in model.parameters():
        parameter.data /= 2
    yield
    for parameter in model.parameters():
        parameter.data *= 2


def scoring(how):
    def train(config, trial):
        model, optimizer, loader, validation = parts(config, trial)
        other = scripts.classifier(config)
        for _ in trial.epochs(3):
            early = loss_of(model) if how == "first" else None
            one_epoch(model, optimizer, loader)
            if how == "copy":
                other[0].bias.data.lerp_(model[0].bias, 0.5)
            trial.report(val_loss=early or SCORES[how](model, other, validation))

    return train


def swapped(model, other, validation):
    with halved(model):
        return loss_of(model)


def swapped_on_a_prepared_loader(model, other, validation):
    with halved(model):
        return evaluate(model, validation)["val_loss"]


def before_a_second_evaluation(model, other, validation):
    loss = loss_of(model)
    swapped(model, other, validation)
    return loss


def beside_a_teacher(model, other, validation):
    return loss_of(other) * 0 + loss_of(model) + loss_of(other) * 0


SCORES = {
    "swapped": swapped,
    "prepared": swapped_on_a_prepared_loader,
    "twice": before_a_second_evaluation,
    "teacher": beside_a_teacher,
    "copy": lambda model, other, validation: loss_of(other),
}


def loaded(saved, tmp_path, creator=scripts.classifier):
    (tmp_path / "saved.pt").write_bytes(saved)
    return load_model(tmp_path / "saved.pt", creator)


@pytest.mark.parametrize("how", ["first", *SCORES])
def test_each_checkpoint_gives_its_score_and_resumes_exactly(trials, tmp_path, how):
    saved = None
    for report in scripts.untouched(scoring(how)).reports:
        (row,) = trials.of(scoring(how), 0, saved, GOAL).rows(1)
        saved = trials.of(scoring(how), 0, trials.save(), GOAL).save()
        assert row["val_loss"] == pytest.approx(report["val_loss"], abs=1e-6)
        assert loss_of(loaded(saved, tmp_path)) == pytest.approx(row["val_loss"], abs=1e-6)
    assert not nn.modules.module._global_forward_pre_hooks


@pytest.mark.parametrize(
    "strategy", ["ddp", pytest.param("fsdp", marks=[pytest.mark.slow, needs_fsdp])]
)
def test_on_two_workers(trials, tmp_path, strategy):
    settings = GOAL | {"strategy": strategy}
    trials.of(scoring("prepared"), 2, None, settings).rows(1)
    (row,) = trials.of(scoring("prepared"), 2, trials.save(), settings).rows(1)
    assert loss_of(loaded(trials.save(), tmp_path)) == pytest.approx(row["val_loss"], abs=1e-6)


@pytest.mark.filterwarnings("error")
def test_steps_after_the_last_score_do_not_change_the_model(trials, tmp_path):
    def train(config, trial):
        model, optimizer, loader, _ = parts(config, trial)
        for step, batch in trial.steps(5, loader):
            if step == 2:
                trial.report(val_loss=loss_of(model))
            one_epoch(model, optimizer, [batch])

    trials.of(train, 0, None, GOAL).rows(1)
    (row,) = trials.of(train, 0, trials.save(), GOAL).rows()
    assert loss_of(loaded(trials.save(), tmp_path)) == pytest.approx(row["val_loss"], abs=1e-6)


def test_an_ordinary_loop_saves_its_weights_once(trials):
    trials.of(scripts.ordinary, 0, None, GOAL, random=True).rows(2)
    assert read(trials.save())["inference"] == []


class Swapping(TrainingOperator):
    def validate_batch(self, batch, batch_info):
        with halved(self.model):
            return super().validate_batch(batch, batch_info)


def test_an_operator_that_swaps_weights_in_to_validate(trials, tmp_path):
    spec = spec_of(
        OperatorSettings,
        **GOAL,
        model_creator=toys.classifier,
        data_creator=lambda config: (toys.points(42, classes=3), VALIDATION),
        loss_creator=nn.CrossEntropyLoss,
        training_operator_cls=Swapping,
        batch_size=4,
        num_workers=0,
    )
    _, unbroken = trials.start(spec).rows(2)
    (first,) = trials.start(spec).rows(1)
    saved = trials.start(spec, trials.save()).save()
    assert loss_of(loaded(saved, tmp_path)) == pytest.approx(first["val_loss"], abs=1e-6)
    assert trials.rows(1)[0]["val_loss"] == unbroken["val_loss"]

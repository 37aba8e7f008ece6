"""What differs on a GPU, and shows on the CPU too."""

import threading
import weakref

import pytest
import torch
from torch import nn

from tests.checks.loops import loop, prepared
from tune_sgd import SettingsError
from tune_sgd.training.loss_divisors import terms_of


def test_del_frees_a_steps_tensors_on_several_ranks(trials):
    def train(config, trial):
        model, optimizer, loader = prepared(config, trial)
        for _ in trial.epochs(2):
            for x, y in loader:
                logits = model(x)
                (nn.functional.cross_entropy(logits, y) / 2).backward()
                optimizer.step()
                kept = weakref.ref(logits)
                del logits
                assert kept() is None
            trial.report(loss=0.0)

    assert len(trials.of(train).rows()) == 2


def test_an_unprepared_optimizer_in_a_hook_is_refused_in_any_thread(trials):
    def make():
        model = nn.Linear(6, 2)
        inner = torch.optim.SGD([model.bias], 0.1)

        def hook(parameter):
            errors = []
            threading.excepthook = lambda failure: errors.append(failure.exc_value)
            (thread := threading.Thread(target=inner.step)).start()
            thread.join()
            for error in errors:
                raise error

        model.bias.register_post_accumulate_grad_hook(hook)
        return model

    with pytest.raises(SettingsError, match="This SGD was not prepared"):
        trials.of(loop(make=make), 1).rows()


def test_a_factor_of_a_loss_is_read_only_after_the_backward_pass():
    errors = torch.ones(3, device="meta", requires_grad=True)
    count = torch.ones(3, device="meta").sum()
    (term,) = terms_of(errors.sum() * count.reciprocal())
    ((factor, power),) = term.factors
    assert (factor.device.type, power) == ("meta", -1)

"""Runners share their lower parts, so the same training gives the same weights in each."""

import pytest
import torch

from tests.contract import subjects


@pytest.mark.parametrize("workers", [1, 2])
def test_an_operator_and_a_function_learn_the_same_weights(trials, workers):
    """With shuffling, BatchNorm and dropout, bit for bit."""
    weights = []
    for subject in (subjects.operator, subjects.function):
        trials.start(subject({"interval": 4, "random": True}, num_workers=workers)).rows(1)
        early = trials.weights()
        trials.rows(2)
        weights.append(trials.weights())
        assert not torch.equal(early, weights[-1])
    assert torch.equal(*weights)

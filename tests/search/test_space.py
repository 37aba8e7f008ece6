"""Tune's distributions as a unit cube, against what Tune itself draws."""

from collections import OrderedDict

import numpy as np
import pytest
from ray import tune
from scipy.stats import ks_2samp
from torch import nn

from tune_sgd import load_space
from tune_sgd.search.space import Space

NUMBERS = [
    tune.uniform(-1, 3),
    tune.quniform(0, 1, 0.1),
    tune.loguniform(1e-5, 1),
    tune.qloguniform(1e-3, 1, 1e-3),
    tune.randn(2, 3),
    tune.qrandn(2, 3, 0.5),
    tune.randint(-2, 3),
    tune.qrandint(0, 30, 5),
    tune.lograndint(1, 500),
    tune.qlograndint(2, 64, 2),
    tune.choice([64, 8, 16]),
    *load_space(
        {
            "a": {"distribution": "beta", "a": 2, "b": 5},
            "b": {"values": [3, 1, 2], "probabilities": [0.7, 0.3, 0]},
        }
    ).values(),
]


def drawn(space, count):
    rng = np.random.default_rng(0)
    points = space.snapped(space.draw(rng, count))
    return points, [space.config_at(point, rng) for point in points]


@pytest.mark.parametrize("domain", NUMBERS, ids=lambda domain: domain.domain_str)
def test_values_are_distributed_as_tunes_and_lead_back_to_their_points(domain):
    points, configs = drawn(space := Space({"x": domain}), 1000)
    ours = [config["x"] for config in configs]
    tunes = domain.sample(size=4000, random_state=1)
    assert ks_2samp(ours, tunes, method="asymp").statistic < 0.06
    assert {type(value) for value in ours} == {type(np.array(tunes[0]).item())}
    back = [space.point_of(config, np.random.default_rng()) for config in configs]
    np.testing.assert_allclose(back, points, atol=2e-3)


def test_groups_lists_grids_conditions_and_functions_come_out_whole():
    options = [{"name": "sgd", "momentum": tune.uniform(0.5, 1)}, {"name": "adam"}]
    space = Space(
        {
            "optimizer": tune.choice(options),
            "net": OrderedDict(act=tune.grid_search([nn.ReLU, nn.Tanh]), depth=2),
            "betas": (0.9, tune.uniform(0.9, 1)),
            "twice": tune.sample_from(lambda config: 2 * config["betas"][1]),
        }
    )
    points, configs = drawn(space, 30)
    assert {tuple(c["optimizer"]) for c in configs} == {("name", "momentum"), ("name",)}
    assert {(c["net"]["act"], c["net"]["depth"]) for c in configs} == {(nn.ReLU, 2), (nn.Tanh, 2)}
    assert all(c["twice"] == 2 * c["betas"][1] and c["betas"][0] == 0.9 for c in configs)
    back = [space.point_of(config, np.random.default_rng()) for config in configs]
    np.testing.assert_allclose(back, points, atol=2e-3)


@pytest.mark.parametrize("optimizer", [{"name": "sgd"}, {"name": "lion"}])
def test_given_values_stay_and_the_rest_is_drawn(optimizer):
    options = [{"name": "adam", "eps": 1}, {"name": "sgd", "momentum": tune.choice([0.9])}]
    twice = tune.sample_from(lambda config: 2 * config["x"])
    space = Space({"x": tune.uniform(0, 1), "optimizer": tune.choice(options), "twice": twice})
    given = {"x": 7, "optimizer": optimizer}
    rng = np.random.default_rng(0)
    whole = optimizer | ({"momentum": 0.9} if optimizer["name"] == "sgd" else {})
    config = space.config_at(space.point_of(given, rng), rng, given)
    assert config == {"x": 7, "optimizer": whole, "twice": 14}

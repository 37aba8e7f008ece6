"""Functions that seed themselves, or that prepare no loader."""

import pytest
import torch
from torch.utils.data import DataLoader

from tests import toys
from tests.function import scripts
from tune_sgd import SettingsError


def seeding_itself(config, trial):
    torch.manual_seed(config["seed"] + trial.world_rank)
    generator = torch.Generator().manual_seed(config["order"]) if "order" in config else None
    loader = trial.prepare(DataLoader(range(12), 12, shuffle=True, generator=generator))
    for _ in trial.epochs(2):
        for batch in loader:
            draws = trial.gather(torch.rand(1))
            order = trial.gather(batch)
        trial.report(order=str(order.tolist()), draw=draws[0])


def test_a_functions_own_seed_decides_its_batches_and_draws(trials):
    def run(workers=0, trial_seed=7, **config):
        rows = trials.of(seeding_itself, workers, None, {"seed": trial_seed}, **config).rows()
        return [row["order"] for row in rows], [row["draw"] for row in rows]

    orders, draws = run(seed=1)
    assert run(seed=1, trial_seed=8) == (orders, draws)
    assert not {*orders, *draws} & {each for part in run(seed=2) for each in part}
    assert run(seed=1, order=3)[0] == run(seed=2, order=3)[0] != run(seed=1, order=4)[0]
    assert run(workers=2, seed=1) == (orders, draws)


def test_a_seed_from_the_clock_is_kept_by_a_resume(trials):
    def train(config, trial):
        torch.seed()
        for _ in trial.epochs(2):
            trial.report(draw=torch.rand(()))

    trials.of(train, 0).rows(1)
    saved = trials.save()
    assert trials.rows()[0]["draw"] == trials.of(train, 0, saved).rows()[0]["draw"]


def without_a_loader(config, trial):
    model = toys.classifier({})
    torch.nn.init.zeros_(model[-1].weight)
    torch.nn.init.zeros_(model[-1].bias)
    model, optimizer = trial.prepare(model, toys.sgd(model, {}))
    own = slice(trial.world_rank, None, trial.world_size) if config["shards"] else slice(None)
    for _ in trial.epochs(2):
        scripts.one_epoch(model, optimizer, [toys.points(12, classes=3)[own]])
        trial.report(score=1.0)


def test_workers_may_shard_their_own_data_but_not_repeat_each_other(trials):
    trials.of(without_a_loader, shards=True).rows()
    toys.assert_close(trials.weights(), scripts.untouched(without_a_loader, shards=True).modules[0])
    with pytest.raises(SettingsError, match=r"same batches.*trial.prepare\(loader\)"):
        trials.of(without_a_loader, shards=False).rows()

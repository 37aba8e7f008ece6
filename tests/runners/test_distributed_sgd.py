import collections
import json
import os

import pytest
import ray
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests import toys
from tests.quick_trainer import QuickSGD
from tests.toys import assert_close, plain_training
from tune_sgd import DistributedSGD, SettingsError, TuneSGDError

BATCHES = list(DataLoader(toys.points(103), 6))


class Regression(nn.Module):
    def __init__(self, worker_idx, device_idx):
        super().__init__()
        self.body = toys.mlp({})
        self.place = (worker_idx, device_idx)

    def forward(self, inputs=None, target=None):
        if inputs is None:
            inputs, target = toys.points(3, seed=self.place[0]).tensors
        return nn.functional.mse_loss(self.body(inputs), target)


def test_workers_and_devices_on_ray(big_ray, tmp_path):
    with DistributedSGD(Regression, 2, 2, optimizer_creator=toys.sgd, seed=7) as sgd:
        assert sgd.foreach_model(lambda model: model.place) == [(0, 0), (0, 1), (1, 0), (1, 1)]
        assert sgd.foreach_worker(lambda worker: (worker.worker_idx, worker.model.place)) == [
            (0, (0, 0)),
            (1, (1, 0)),
        ]
        assert len(set(sgd.foreach_worker(os.getpid))) == 2
        (group,) = [g for g in ray.util.placement_group_table().values() if g["state"] == "CREATED"]
        assert list(group["bundles"].values()) == [{"CPU": 2}] * 2
        assert [sgd.step(batch) for batch in BATCHES] == [None] * 18
        for weights in sgd.foreach_model(toys.flat):
            assert_close(weights, plain_training())


@pytest.mark.parametrize("strategy", ["ps", "simple"])
def test_warmup_stats_and_checkpoints(tmp_path, strategy):
    settings = {"optimizer_creator": toys.sgd, "strategy": strategy}
    with (
        QuickSGD(Regression, 2, seed=7, **settings) as first,
        QuickSGD(Regression, 3, **settings) as second,
    ):
        inputs, target = BATCHES[0]
        first.warmup(BATCHES[0])
        stats = first.step({"target": target, "inputs": inputs}, fetch_stats=True)
        expected = nn.functional.mse_loss(toys.initial()(inputs), target).item()
        assert stats == {"loss": pytest.approx(expected), "global_step": 1, "diverged": False}
        first.warmup()
        first.save_checkpoint(tmp_path / "sgd.pt")
        second.restore_checkpoint(tmp_path / "sgd.pt")
        for batch in BATCHES[1:]:
            second.step(batch)
        assert_close(second.for_model(toys.flat), plain_training())


def test_models_that_make_their_own_batches_count_alike():
    with QuickSGD(Regression, 2, config={"lr": 0.1}, seed=7) as sgd:
        sgd.step()
        both = [
            torch.cat(pair)
            for pair in zip(*(toys.points(3, seed=s).tensors for s in (0, 1)), strict=True)
        ]
        assert_close(
            sgd.for_model(toys.flat), plain_training([both], config={"lr": 0.1, "momentum": 0})
        )


def test_bad_input():
    with pytest.raises(SettingsError, match=r"model_creator\(worker_idx, device_idx\)"):
        DistributedSGD(toys.mlp, 2)
    with pytest.raises(SettingsError, match="devices_per_worker=0"):
        DistributedSGD(Regression, 2, 0)
    with pytest.raises(SettingsError, match="batch_size=4 is not a setting"):
        DistributedSGD(Regression, 2, batch_size=4)
    with QuickSGD(Regression, 2) as sgd:
        for batch, message in [
            (torch.ones(0, 4), "empty"),
            ([torch.ones(4, 4), torch.ones(3, 1)], "Cannot cut"),
            ("text", "Cannot count"),
        ]:
            with pytest.raises(SettingsError, match=message):
                sgd.step(batch)
        assert sgd.step(fetch_stats=True)["global_step"] == 1
    with QuickSGD(lambda *_: toys.mlp({}), 2) as sgd:
        with pytest.raises(SettingsError, match="must return its mean loss"):
            sgd.step(torch.ones(4, 4))
        with pytest.raises(TuneSGDError, match="ended by"):
            sgd.step()


def spans(path):
    events = json.loads(path.read_text())["traceEvents"]
    rows = {event["tid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    found = collections.defaultdict(collections.Counter)
    for event in events:
        if event["ph"] == "X":
            assert event["ts"] >= 0 <= event["dur"]
            found[rows[event["tid"]]][event["name"]] += 1
    return found


@pytest.mark.parametrize(("strategy", "exchanges"), [("ddp", 3), ("ps", 6)])
def test_a_timeline_has_every_phase_of_the_calls_inside_it(trainer, tmp_path, strategy, exchanges):
    run = trainer(strategy=strategy)
    with QuickSGD(Regression, 2, strategy=strategy) as sgd:
        for front, step in ((run, lambda: run.train(1)), (sgd, sgd.step)):
            step()
            with front.timeline(tmp_path / "trace.json"):
                step(), step(), step()
            step()
            phases = {"data": 3, "forward": 3, "backward": 3, "exchange": exchanges, "update": 3}
            assert spans(tmp_path / "trace.json") == {"rank 0": phases, "rank 1": phases}

"""When a function's reports become results, and how it ends."""

import math

import pytest
import torch

from tests.function import scripts
from tune_sgd.settings.spec import TrialInfo
from tune_sgd.utils.metrics import NOTHING_NEW


def needing(*metrics, name="a"):
    return {"trial": TrialInfo(name, ".", dict.fromkeys(metrics))}


def test_a_result_has_the_trials_facts(trials):
    row = trials.of(scripts.ordinary).rows(2)[1]
    facts = {"epoch": 2, "global_step": 12, "num_workers": 2, "seed": 7, "train_samples": 42}
    assert row.items() >= (facts | {"diverged": False, "done": False}).items()
    assert row["time_train_s"] > 0
    assert row["time_val_s"] > 0


def test_reports_merge_until_they_have_the_sweeps_metric(trials):
    def train(config, trial):
        for epoch in trial.epochs(5):
            trial.report({"at": epoch, "by_rank": float(trial.world_rank)})
            if epoch % 2:
                trial.report(val={"score": epoch * 10})

    rows = trials.of(train, settings=needing("val/score", "epoch")).rows()
    assert [(row["at"], row["by_rank"]) for row in rows] == [(1, 0.5), (3, 0.5), (4, 0.5)]
    assert [rows[0]["val"], rows[2]["val/score"]] == [{"score": 10}, 30]


def test_a_metric_that_never_comes_is_nan_with_a_warning(trials):
    with pytest.warns(UserWarning, match=r"\['val_acc'\].*'val_accuracy'"):
        (row,) = trials.of(scripts.ordinary, 0, settings=needing("val_acc")).rows()
    assert math.isnan(row["val_acc"])
    assert row["done"]


def test_no_result_comes_while_gradients_are_unapplied(trials):
    def train(config, trial):
        model, optimizer, loader, _ = scripts.parts(config, trial)
        for step, (inputs, _) in trial.steps(6, loader):
            model(inputs).mean().backward()
            trial.report(at=step)
            if step % 3 == 2:
                optimizer.step()

    assert [row["at"] for row in trials.of(train).rows()] == [2, 5]


def test_a_return_with_nothing_new_is_a_row_only_for_a_clone(trials):
    def train(config, trial):
        for epoch in trial.epochs():
            if epoch == 2:
                break
            trial.report(score=epoch)

    assert [NOTHING_NEW in row for row in trials.of(train).rows()] == [False, False, True]
    trials.of(train).rows(2)
    saved = trials.save()
    assert NOTHING_NEW in trials.of(train, saved=saved).rows()[0]
    (clone,) = trials.of(train, saved=saved, settings=needing(name="b")).rows()
    assert (clone["score"], clone["done"], NOTHING_NEW in clone) == (1, True, False)


def test_a_finished_trial_trains_on_under_a_longer_loop(trials):
    trials.of(scripts.ordinary, epochs=2).rows()
    trials.of(scripts.ordinary, saved=trials.save()).rows()
    resumed = trials.weights()
    trials.of(scripts.ordinary).rows()
    assert torch.equal(trials.weights(), resumed)


@pytest.mark.parametrize("swallows", [False, True])
def test_a_stop_runs_finally_blocks_and_not_the_code_after_the_loop(trials, tmp_path, swallows):
    def train(config, trial):
        model, _, loader, validation = scripts.parts(config, trial)
        try:
            for _ in trial.epochs():
                try:
                    for _ in loader:
                        trial.report(score=1)
                except BaseException:
                    if not swallows:
                        raise
            (tmp_path / "after").touch()
        finally:
            if trial.world_rank == 0:
                trial.report(**scripts.evaluate(model, validation))
            (tmp_path / f"finally {trial.world_rank}").touch()

    trials.of(train).rows(2)
    assert trials.of(scripts.ordinary, epochs=1).rows()[0]["done"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["finally 0", "finally 1"]


def test_a_diverged_trial_reports_the_worst_to_its_end(trials):
    def train(config, trial):
        model = trial.prepare(scripts.classifier(config))
        for epoch in trial.epochs(4):
            assert epoch < 2
            model[0].bias.data[0] = math.nan if epoch else 0
            trial.report(loss=1.0, top1Acc=0.5, r2=0.3, other=2.0, epoch=epoch + 1)

    rows = trials.of(train, settings={"worst": {"r2": -1}}).rows(2)
    rows += trials.of(train, saved=trials.save(), settings={"worst": {"r2": -1}}).rows()
    assert [(row["epoch"], row["diverged"]) for row in rows] == [(n, n > 1) for n in (1, 2, 3, 4)]
    for row in rows[1:]:
        assert (row["loss"], row["top1Acc"], row["r2"]) == (1e30, 0, -1)
        assert math.isnan(row["other"])


def test_a_threads_own_switches_do_not_reach_the_next_trial(trials):
    def train(config, trial):
        own = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.empty(0).device.type
        for _ in trial.epochs():
            trial.report(switches=str(own))
            torch.set_grad_enabled(False)
            torch.set_autocast_enabled("cpu", True)
            torch.set_default_device("meta")

    assert [trials.of(train).rows(1)[0]["switches"] for _ in range(2)] == [
        "(True, False, 'cpu')"
    ] * 2


def test_each_ranks_own_state_comes_back(trials):
    def train(config, trial):
        trial.state.setdefault("total", torch.zeros(()))
        for _ in trial.epochs(2):
            trial.state["total"] += trial.world_rank + 1
            trial.report(totals=trial.gather(trial.state["total"]))

    trials.of(train).rows(1)
    assert trials.of(train, saved=trials.save()).rows()[0]["totals"] == [2, 4]

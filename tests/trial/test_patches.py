"""Each fault of Tune's that tune_sgd works around: present without the workaround, gone with it."""

import copy
import json
import shutil
import subprocess
import sys
import time
import types
from pathlib import Path

import pytest
from ray import tune
from ray.tune.experiment import Trial
from ray.tune.impl.placeholder import create_resolvers_map, inject_placeholders
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.conftest import ROOT, wait_until
from tests.trial import sweeps
from tune_sgd import PopulationBasedTraining
from tune_sgd.trial import patches
from tune_sgd.trial.patches import base


class Counter(tune.Trainable):
    """Some other package's trainable. It starts in a third of the time that torch takes."""

    def step(self):
        if folder := self.config.get("meet_in"):
            # Or one process could serve both trials in turn, while the other starts.
            Path(folder, f"{self.trial_id}.at-{self.iteration}").touch()
            while len(list(Path(folder).glob(f"*.at-{self.iteration}"))) < 2:
                time.sleep(0.01)
        if self.iteration == self.config.get("fails_at") and not self._restored:
            raise RuntimeError("once")
        return {"score": self.config.get("lr", 0) + self.iteration}

    def save_checkpoint(self, checkpoint_dir):
        return {}

    def load_checkpoint(self, checkpoint):
        pass

    def reset_config(self, new_config):
        return True


class Ours(Counter):
    _settings_class = "passes for a trainable of tune_sgd"


BOTH = pytest.mark.parametrize(("trainable", "fixed"), [(Counter, False), (Ours, True)])


@pytest.fixture(autouse=True)
def _installed():
    patches.install()


class Reported(tune.Callback):
    def __init__(self):
        self.count = 0

    def on_trial_result(self, trial, **_):
        self.count += 1
        if self.count == 5:
            # What Tune's sync does, every 10 seconds or more.
            shutil.copytree(trial.local_path, trial.path, dirs_exist_ok=True)


def pbt(kind=tune.schedulers.PopulationBasedTraining, **options):
    mutations = {"lr": tune.uniform(0, 1)}
    return kind("training_iteration", "score", "max", 2, hyperparam_mutations=mutations, **options)


@BOTH
def test_rows_events_and_final_checkpoints_under_pbt(small_ray, tmp_path, trainable, fixed):
    reported = Reported()
    analysis = sweeps.run(
        tune.with_resources(trainable, {"cpu": 2}),
        tmp_path,
        21,
        num_samples=2,
        scheduler=pbt(),
        callbacks=[reported],
    )
    rows = sum(len(frame) for frame in analysis.trial_dataframes.values())
    events = sum(
        len(EventAccumulator(t.path, purge_orphaned_data=False).Reload().Scalars("ray/tune/score"))
        for t in analysis.trials
    )
    finals = [t.latest_checkpoint_result.metrics["training_iteration"] for t in analysis.trials]
    assert (rows == reported.count, events == reported.count, finals == [21, 21]) == (fixed,) * 3


def test_rows_after_a_retry(small_ray, tmp_path):
    analysis = sweeps.run(
        Ours,
        tmp_path,
        6,
        config={"fails_at": 5},
        max_failures=1,
        checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=4, checkpoint_at_end=False),
    )
    (frame,) = analysis.trial_dataframes.values()
    assert frame["training_iteration"].tolist() == [1, 2, 3, 4, 5, 5, 6]
    assert analysis.trials[0].latest_checkpoint_result.metrics["training_iteration"] == 4


@BOTH
def test_a_replay_with_periodic_checkpoints_runs_to_its_end(small_ray, tmp_path, trainable, fixed):
    (tmp_path / "policy").write_text(json.dumps(["a", "b", 2, 2, {"lr": 1}, {"lr": 2}]))
    analysis = sweeps.run(
        trainable,
        tmp_path,
        6,
        scheduler=tune.schedulers.PopulationBasedTrainingReplay(str(tmp_path / "policy")),
        checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=1),
    )
    assert analysis.trials[0].last_result["training_iteration"] == (6 if fixed else 3)


@BOTH
def test_a_clone_does_not_starve_its_donor(small_ray, tmp_path, trainable, fixed):
    class Overfitting(trainable):
        def step(self):
            return {"score": -self.iteration}

    reported = Reported()
    analysis = sweeps.run(
        tune.with_resources(Overfitting, {"cpu": 2}),
        tmp_path,
        num_samples=2,
        scheduler=pbt(),
        callbacks=[reported],
        stop=lambda _, result: result["training_iteration"] == 8 or reported.count > 60,
    )
    assert len(analysis.trials) == 2
    assert (reported.count < 60) == fixed


@BOTH
def test_a_policy_names_the_iteration_that_was_cloned(small_ray, tmp_path, trainable, fixed):
    class Late(trainable):
        def step(self):
            # The better trial reaches the barrier last.
            if self.config["lr"] and self.iteration == 1:
                assert wait_until((tmp_path / "saved").exists)
            return super().step()

        def save_checkpoint(self, checkpoint_dir):
            (tmp_path / "saved").touch()

    config = {"lr": tune.grid_search([0, 1])}
    sweeps.run(Late, tmp_path, 3, config=config, scheduler=pbt(synch=True))
    policy = json.loads((tmp_path / "sweep" / "pbt_global.txt").read_text())
    assert policy[3] == (2 if fixed else 1)


@BOTH
def test_exploits_keep_their_actors(small_ray, tmp_path, trainable, fixed):
    pids = set()

    class Pids(tune.Callback):
        def on_trial_result(self, result, **_):
            pids.add(result["pid"])

    scheduler = pbt(PopulationBasedTraining, synch=True)
    sweeps.run(
        tune.with_resources(trainable, {"cpu": 1}),
        tmp_path,
        7,
        config={"meet_in": str(tmp_path)},
        num_samples=2,
        scheduler=scheduler,
        callbacks=[Pids()],
    )
    assert (len(pids) <= 2) == fixed


@BOTH
def test_a_restored_config_keeps_its_mutation(small_ray, trainable, fixed):
    tune.register_trainable("mutating", trainable)
    resolvers = create_resolvers_map()
    trial = Trial("mutating", config=inject_placeholders({"lr": 1, "creator": len}, resolvers))
    trial.resolve_config_placeholders(resolvers)
    sampler = tune.schedulers.PopulationBasedTraining(
        metric="score", mode="max", hyperparam_mutations={"drawn": [5]}
    )
    sampler.on_trial_add(types.SimpleNamespace(search_alg=None), trial)
    trial.resolve_config_placeholders(resolvers)
    assert trial.config.pop("drawn", None) == (5 if fixed else None)
    trial.set_config(copy.deepcopy(trial.config) | {"lr": 2})
    newer = create_resolvers_map()
    inject_placeholders({"lr": 1, "creator": abs}, newer)
    trial.resolve_config_placeholders(newer)
    assert trial.config == {"lr": 2 if fixed else 1, "creator": abs}


class Changed:
    def method(self):
        return "Tune's own result"


@pytest.mark.parametrize("method", ["renamed", "method"])
def test_a_changed_ray_costs_a_warning_and_nothing_else(monkeypatch, method):
    def around(changed):
        yield changed._attribute_that_is_gone

    workaround = base.Workaround(f"{__name__}.Changed", method, "rows get lost", around)
    monkeypatch.setitem(base.WORKAROUNDS, method, workaround)
    base.ENABLED.add(method)

    def run():
        patches.install()
        return Changed().method()

    with pytest.warns(UserWarning, match="differs from what tune_sgd expects.*rows get lost"):
        assert run() == "Tune's own result"


def test_importing_and_binding_patch_nothing():
    check = (
        "from tests.trial import sweeps; from tune_sgd import PopulationBasedTraining\n"
        "from tune_sgd.trial.patches import base\n"
        "sweeps.trainable(); assert not base._installed"
    )
    subprocess.run([sys.executable, "-c", check], cwd=ROOT, check=True)


def test_private_names_of_rays_are_in_one_folder():
    names = ("._storage", "._internal", "ray._", "controller._", "trial._")
    users = {
        file.parent.name
        for file in Path(ROOT, "tune_sgd").rglob("*.py")
        if any(name in file.read_text() for name in names)
    }
    assert users == {"patches"}

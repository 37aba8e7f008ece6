"""Each fault of Tune's that tune_sgd works around: present without the workaround, gone with it."""

import copy
import json
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import time
import types
from pathlib import Path

import pytest
import ray
from ray import cloudpickle, tune
from ray.train._internal.storage import _FilesystemSyncer
from ray.tune.experiment import Trial
from ray.tune.impl.placeholder import create_resolvers_map, inject_placeholders
from tensorboard.backend.event_processing.data_provider import MultiplexerDataProvider
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer
from tensorboard.context import RequestContext
from tensorboard.plugins.base_plugin import TBContext
from tensorboard.plugins.hparams.backend_context import Context

import tune_sgd
from tests.conftest import ROOT, has_all_cpus, wait_until
from tests.trial import sweeps
from tune_sgd import PopulationBasedTraining
from tune_sgd.patches import tune as patches
from tune_sgd.patches.tune import base
from tune_sgd.patches.tune.pbt import skip_cloned_numbers
from tune_sgd.patches.tune.storage import storage_of
from tune_sgd.storage.folder import Folder

pytestmark = pytest.mark.release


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
    _announce = staticmethod(lambda searched: None)


BOTH = pytest.mark.parametrize(("trainable", "fixed"), [(Counter, False), (Ours, True)])


def uninstall():
    while base.installed:
        workaround = base.WORKAROUNDS[base.installed.pop()]
        owner = pkgutil.resolve_name(workaround.owner)
        setattr(owner, workaround.method, getattr(owner, workaround.method).__wrapped__)


@pytest.fixture(autouse=True)
def _as_in_a_new_process(bare_tune):
    """So each test also shows that its run installs the workaround by itself."""
    uninstall()
    patches.install_early()
    patches.install()


class Reported(tune.Callback):
    def __init__(self):
        self.count = 0

    def on_trial_result(self, trial, **_):
        self.count += 1
        if self.count == 5:
            # What Tune's sync does, every 10 seconds or more.
            storage = trial.storage
            syncer = _FilesystemSyncer(storage.storage_filesystem)
            syncer.sync_up(storage.experiment_driver_staging_path, storage.experiment_fs_path)
            syncer.wait()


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
def test_a_retry_keeps_its_place_at_the_barrier(small_ray, tmp_path, trainable, fixed):
    judged = []

    class Watching(tune.schedulers.PopulationBasedTraining):
        def _quantiles(self):
            judged.append([state.last_train_time for state in self._trial_state.values()])
            return [], []

        def on_trial_result(self, controller, trial, result):
            (tmp_path / f"heard-{result['training_iteration']}").touch()
            return super().on_trial_result(controller, trial, result)

    class FailingOnce(trainable):
        def step(self):
            is_due = self.trial_id.endswith("0") and self.iteration == 2
            if is_due and not (proof := tmp_path / "failed").exists():
                # Tune goes wrong only if the other trial already waits at the next barrier.
                assert wait_until((tmp_path / "heard-4").exists)
                proof.touch()
                raise RuntimeError("once")
            return super().step()

    options = {"num_samples": 2, "max_failures": 1, "scheduler": pbt(Watching, synch=True)}
    sweeps.run(FailingOnce, tmp_path, 7, **options)
    assert (tmp_path / "failed").exists()
    assert judged[:2] == [[2, 2], [4 if fixed else 3, 4]]
    assert (judged == [[2, 2], [4, 4], [6, 6]]) == fixed


@BOTH
def test_a_trial_is_retried_if_its_warm_actor_dies(small_ray, tmp_path, trainable, fixed):
    class Mortal(trainable):
        def reset_config(self, new_config):
            os.kill(os.getpid(), signal.SIGKILL)

    options = {"num_samples": 2, "max_failures": 1, "raise_on_failed_trial": False}
    analysis = sweeps.run(tune.with_resources(Mortal, {"cpu": 2}), tmp_path, 2, **options)
    assert sum(trial.num_failures for trial in analysis.trials) == (1 if fixed else 2)
    assert ({trial.status for trial in analysis.trials} == {"TERMINATED"}) == fixed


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
def test_a_donor_that_is_saving_is_not_saved_again(small_ray, tmp_path, trainable, fixed):
    class Heard(tune.schedulers.PopulationBasedTraining):
        def on_trial_result(self, controller, trial, result):
            if (trial.config["lr"], result["training_iteration"]) == (0, 2):
                (tmp_path / "heard").touch()
            return super().on_trial_result(controller, trial, result)

    class Counting(trainable):
        """The worse trial reaches the barrier while the better one saves there."""

        steps = 0

        def step(self):
            if (self.config["lr"], self.iteration) == (0, 1):
                assert wait_until((tmp_path / "saves").exists)
            self.steps += 1
            return super().step() | {"steps": self.steps}

        def save_checkpoint(self, checkpoint_dir):
            if (self.config["lr"], self.iteration) == (1, 2):
                with (tmp_path / "saves").open("a") as file:
                    file.write("x")
                assert wait_until((tmp_path / "heard").exists)
            return {"steps": self.steps}

        def load_checkpoint(self, checkpoint):
            self.steps = checkpoint["steps"]

    analysis = sweeps.run(
        Counting,
        tmp_path,
        3,
        config={"lr": tune.grid_search([1, 0])},
        scheduler=pbt(Heard, synch=True),
        checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=1),
    )
    assert (tmp_path / "saves").read_text() == ("x" if fixed else "xx")
    # Left to Tune, it depends on timing whether the clone gets the donor's later weights.
    assert not fixed or [trial.last_result["steps"] for trial in analysis.trials] == [3, 3]


def test_a_retry_does_not_number_a_checkpoint_as_one_that_was_cloned():
    def trial(checkpoint, **storage):
        made = types.SimpleNamespace(checkpoint=types.SimpleNamespace(path=checkpoint))
        made.storage = types.SimpleNamespace(**storage)
        return made

    donor = trial("a/checkpoint_000002", trial_fs_path="a", current_checkpoint_index=2)
    trials = [donor, trial("a/checkpoint_000003"), trial("c/checkpoint_000009")]
    next(skip_cloned_numbers(types.SimpleNamespace(get_trials=lambda: trials), donor))
    assert donor.storage.current_checkpoint_index == 3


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
    base.install("keep_mutations", "keep_first_samples")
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


class Stalled(tune.Stopper):
    """Ends a sweep in which every trial that is left is paused, and stays so."""

    def __init__(self):
        self.trials, self.idle_passes = [], 0

    def __call__(self, trial_id, result):
        return result["training_iteration"] == 5

    def stop_all(self):
        left = {trial.status for trial in self.trials if not trial.is_finished()}
        self.idle_passes = self.idle_passes + 1 if left == {"PAUSED"} else 0
        return self.idle_passes > 10

    def watcher(self):
        stopper = self

        class Watcher(tune.Callback):
            def on_step_end(self, trials, **_):
                stopper.trials = trials

        return Watcher()


@BOTH
@pytest.mark.parametrize("ending", ["fails", "returns"])
def test_synchronous_pbt_goes_on_without_a_trial(small_ray, tmp_path, trainable, fixed, ending):
    class Leaving(trainable):
        def step(self):
            leaves = self.trial_id.endswith("2")
            assert not (leaves and ending == "fails")
            return super().step() | {"done": leaves}

    stalled = Stalled()
    # One at a time, so that the last trial is the one that the others wait for.
    analysis = sweeps.run(
        tune.with_resources(Leaving, {"cpu": 2}),
        tmp_path,
        num_samples=3,
        scheduler=pbt(synch=True),
        stop=stalled,
        callbacks=[stalled.watcher()],
    )
    lengths = [trial.last_result["training_iteration"] for trial in analysis.trials[:2]]
    assert lengths == [5 if fixed else 2] * 2


@BOTH
@pytest.mark.filterwarnings("ignore:Using .CheckpointConfig.num_to_keep")
def test_a_donors_checkpoint_outlasts_num_to_keep(small_ray, tmp_path, trainable, fixed):
    keep = tune.CheckpointConfig(num_to_keep=1, checkpoint_frequency=1)
    analysis = sweeps.run(
        tune.with_resources(trainable, {"cpu": 2}),
        tmp_path,
        9,
        config={"lr": tune.grid_search([100, 0, 50])},
        scheduler=pbt(quantile_fraction=0.5),
        checkpoint_config=keep,
    )
    assert (sweeps.errors(analysis) == [None] * 3) == fixed
    assert all(len(list(Path(t.path).glob("checkpoint_*"))) <= 3 for t in analysis.trials)


@pytest.mark.parametrize(("keys", "fixed"), [({}, False), ({"time_setup_s": 0}, True)])
def test_a_diverged_trial_is_no_plateau(keys, fixed):
    base.install("skip_diverged")
    stopper = tune.stopper.ExperimentPlateauStopper("loss", top=2)
    for _ in range(3):
        stopper("a", {"loss": 1e30, "diverged": True, **keys})
    assert stopper.stop_all() != fixed
    assert [stopper("b", {"loss": 0.5, "diverged": False, **keys}) for _ in range(3)][-1]


class Reached(tune.Stopper):
    reached = False

    def __call__(self, trial_id, result):
        self.reached |= result["score"] >= 3

    def stop_all(self):
        return self.reached


@BOTH
def test_the_iteration_that_ends_a_sweep_is_saved(small_ray, tmp_path, trainable, fixed):
    (trial,) = sweeps.run(trainable, tmp_path, stop=Reached()).trials
    saved = trial.latest_checkpoint_result
    assert (saved and saved.metrics["score"]) == (3 if fixed else None)


@BOTH
def test_the_folder_keeps_the_mode_and_every_hparams_column(small_ray, tmp_path, trainable, fixed):
    config = {"opt": tune.grid_search([{"momentum": 0.9}, {"beta": 0.8}])}
    path = sweeps.run(
        trainable, tmp_path, 1, config=config, metric="score", mode="min"
    ).experiment_path
    assert Folder(path).mode == ("min" if fixed else None)

    events = EventMultiplexer().AddRunsFromDirectory(path).Reload()
    tab = Context(TBContext(data_provider=MultiplexerDataProvider(events, path)))
    request = RequestContext()
    found = tab.hparams_metadata(request, ""), tab.hparams_from_data_provider(request, "", None)
    table = tab.experiment_from_metadata(request, "", True, *found)
    assert len({column.name for column in table.hparam_infos}) == (2 if fixed else 1)
    assert "ray/tune/score" in {metric.name.tag for metric in table.metric_infos}


@BOTH
def test_a_restore_takes_a_trainable_bound_to_other_settings(small_ray, tmp_path, trainable, fixed):
    first, second = (type(f"Bound_{digest}", (trainable,), {}) for digest in ("00000a", "00000b"))
    sweeps.fit(first, tmp_path, 1, {})
    with (
        pytest.warns(UserWarning, match="differ")
        if fixed
        else pytest.raises(ValueError, match="Bound")
    ):
        tune.Tuner.restore(str(tmp_path / "sweep"), second)


@BOTH
def test_a_renamed_sweep_goes_on_in_its_new_folder(small_ray, tmp_path, trainable, fixed):
    class Breaking(trainable):
        def step(self):
            assert self.iteration < 1 or (tmp_path / "mended").exists()
            return super().step()

    options = {"failure_config": tune.FailureConfig(fail_fast=True)}
    space = {"lr": tune.grid_search([1, 2, 3])}
    sweeps.fit(Breaking, tmp_path, 2, space, options, max_concurrent_trials=1)
    (snapshot,) = (tmp_path / "sweep").glob("basic-variant-state*")
    # fail_fast has marked the search as finished and the sweep as failed. A kill would not have.
    state = pickle.loads(snapshot.read_bytes()) | {"_finished": False}
    snapshot.write_bytes(cloudpickle.dumps(state))
    (snapshot,) = (tmp_path / "sweep").glob("experiment_state*")
    snapshot.write_text(snapshot.read_text().replace('_errored": true', '_errored": false'))
    moved = (tmp_path / "sweep").rename(tmp_path / "été 100% #1")
    (tmp_path / "mended").touch()
    results = tune.Tuner.restore(str(moved), Breaking, resume_errored=True).fit()
    # Left to Tune, the second trial is sent to the old folder, and fails there.
    places = [(Path(result.path).parent, result.error) for result in results]
    assert (places == [(moved, None)] * 3 and not (tmp_path / "sweep").exists()) == fixed


@BOTH
def test_new_and_reused_actors_learn_metrics_and_limit(small_ray, tmp_path, trainable, fixed):
    class Asking(trainable):
        def step(self):
            return {"score": 1, "other": 1, "told": storage_of(self).goal[:2]}

    options = {"scheduler": tune.schedulers.ASHAScheduler(metric="other", mode="max")}
    analysis = sweeps.run(Asking, tmp_path, 1, num_samples=2, max_concurrent_trials=1, **options)
    told = ({"other": "max"}, 1) if fixed else ({}, float("inf"))
    assert [each.last_result["told"] for each in analysis.trials] == [told] * 2


@BOTH
def test_a_cancelled_request_loses_no_cpu(small_ray, tmp_path, trainable, fixed):
    request = tune.PlacementGroupFactory([{"CPU": 0.001}])

    class Cancelling(tune.schedulers.FIFOScheduler):
        def on_trial_result(self, controller, trial, result):
            manager = controller._actor_manager._resource_manager
            # Without the workaround, about one turn in ten loses its share of a CPU.
            for turn in range(200):
                manager.request_resources(request)
                time.sleep(turn % 4 * 1e-4)
                manager.cancel_resource_request(request)
                other = type(manager)()
                other.request_resources(request)
                other.clear()
            return super().on_trial_result(controller, trial, result)

    sweeps.run(trainable, tmp_path, 2, scheduler=Cancelling())
    assert has_all_cpus() == fixed


class Changed:
    def method(self):
        return "Tune's own result"


@pytest.mark.parametrize("method", ["renamed", "method"])
@pytest.mark.parametrize(
    ("version", "blame"),
    [("3.0.0", "Ray differs from what tune_sgd expects"), ("2.61.1", r"^One of tune_sgd's.*\.py:")],
)
def test_a_failing_workaround_costs_a_warning_and_nothing_else(monkeypatch, method, version, blame):
    def around(changed):
        """Without this, rows get lost."""
        yield changed._attribute_that_is_gone

    name = f"{method} {version}"
    workaround = base.Workaround(f"{__name__}.Changed", method, around, None, bool)
    monkeypatch.setattr(ray, "__version__", version)
    monkeypatch.setattr(Changed, "method", Changed.method)
    monkeypatch.setattr(base, "installed", [])
    monkeypatch.setitem(base.WORKAROUNDS, name, workaround)

    def run():
        base.install(name)
        return Changed().method()

    with pytest.warns(UserWarning, match=f"{blame}.*rows get lost"):
        assert run() == "Tune's own result"


def test_if_no_run_can_be_asked_what_it_needs_all_is_installed(monkeypatch):
    uninstall()
    monkeypatch.setattr(base, "_failed", set())
    monkeypatch.delattr(f"{base.CONTROLLER}._wrapped")
    with pytest.warns(UserWarning, match="a run lacks some workarounds"):
        patches.install()
    assert set(base.installed) == base.WORKAROUNDS.keys() - {"prepare_run"}


ALWAYS = "take_old_name stage_apart spare_users_files prepare_run"
MEMORY = "count_kills forbid_retry"
PLAIN = "tell_new_actor tell_reused_actor store_new_trial_here find_checkpoint_here"
TUNES_LOGGERS = "keep_rows quote_formulas"
REUSE = "count_death_once tell_idle_actors keep_pool"
WARM = "cache_actor keep_cached_actors"
STOPPER = "hold_last_trial save_before_stopping"
PAUSES = "share_running_save forget_stop"
CLONES = "let_donor_run log_exploit release_barrier keep_pbt_state skip_cloned_numbers"
RUNS = {
    "sweep": (dict, [REUSE, STOPPER]),
    "sweep with ASHA": (lambda: {"scheduler": "asha"}, [REUSE, STOPPER]),
    "sweep with a scheduler that pauses": (
        lambda: {"scheduler": tune.schedulers.MedianStoppingRule()},
        [REUSE, STOPPER, WARM, PAUSES],
    ),
    "sweep with PBT": (lambda: {"scheduler": pbt()}, [REUSE, STOPPER, WARM, PAUSES, CLONES]),
    "Tuner with our loggers": (lambda: {"callbacks": tune_sgd.loggers()}, [PLAIN]),
    "tune.run": (dict, [PLAIN, TUNES_LOGGERS, REUSE, "keep_final_model"]),
    "tune.run with PBT, a stopper and num_to_keep": (
        lambda: {
            "scheduler": pbt(),
            "stop": tune.stopper.MaximumIterationStopper(1),
            "checkpoint_config": tune.CheckpointConfig(num_to_keep=9, checkpoint_frequency=1),
        },
        [
            *(PLAIN, TUNES_LOGGERS, REUSE, STOPPER, PAUSES, CLONES),
            "skip_diverged keep_donor_checkpoint keep_mutations keep_first_samples",
        ],
    ),
}


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.filterwarnings("ignore:Using .CheckpointConfig.num_to_keep")
def test_a_run_installs_only_what_it_needs(small_ray, tmp_path, run):
    def train(config, trial):
        for _ in trial.epochs():
            trial.report(score=1, rate=config.get("lr"))

    uninstall()
    trainable = tune_sgd.as_trainable(train, num_workers=0)
    options, expected = RUNS[run]
    if run.startswith("sweep"):
        goal = {"metric": "score", "mode": "max", "max_iterations": 1}
        tune_sgd.sweep(trainable, path=tmp_path, **goal, **options())
    elif run.startswith("Tuner"):
        sweeps.fit(trainable, tmp_path, 1, {}, options(), reuse_actors=False)
    else:
        sweeps.run(trainable, tmp_path, 1, **options())
    assert sorted(base.installed) == sorted(" ".join([ALWAYS, MEMORY, *expected]).split())


def test_another_packages_run_installs_nothing(small_ray, tmp_path):
    sweeps.run(Counter, tmp_path, 1, scheduler=pbt())
    assert sorted(base.installed) == sorted(ALWAYS.split())


MOVED_NAMES = """
import pytest, sys, ray.tune.result, ray.train._internal.session, tune_sgd
from tests.sweeps.test_sweep import quick

tune_sgd.init(num_cpus=1)
ray.__version__ = "3.0.0"
del ray.tune.result.DEFAULT_METRIC
moved = vars(ray.train._internal.session).pop("_TrainingResult")

def only_for_ray(name):
    # Ray's own code and pickles would know the new place.
    if name != "_TrainingResult" or sys._getframe(1).f_globals["__name__"].startswith("tune_sgd"):
        raise AttributeError(name)
    return moved

ray.train._internal.session.__getattr__ = only_for_ray
call = {"space": {"lr": 1}, "path": sys.argv[1], "metric": "val_loss"}
with pytest.warns(UserWarning, match="differs from what tune_sgd expects.*scheduler's metric"):
    assert len(tune_sgd.sweep(quick(), max_iterations=2, **call).history) == 2
with pytest.raises(tune_sgd.TuneSGDError, match="cannot go on from its checkpoint, which is kept"):
    tune_sgd.sweep(quick(), max_iterations=3, **call)
assert tune_sgd.load_experiment(sys.argv[1]).best_checkpoint().name == "checkpoint_000001"
"""


def test_names_that_ray_has_moved_break_no_trial(tmp_path):
    subprocess.run([sys.executable, "-c", MOVED_NAMES, tmp_path], cwd=ROOT, check=True)


def test_importing_patches_nothing_and_binding_only_what_tune_needs_first():
    check = (
        "from tests.trial import sweeps; from tune_sgd import PopulationBasedTraining\n"
        "from tune_sgd.patches.tune import base; assert not base.installed\n"
        "sweeps.trainable()\n"
        "assert base.installed == ['take_old_name', 'stage_apart', 'spare_users_files']"
    )
    subprocess.run([sys.executable, "-c", check], cwd=ROOT, check=True)

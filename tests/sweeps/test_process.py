"""A sweep leaves the user's process, and other Tune runs in it, as they were."""

import errno
import fcntl
import os
import signal
import subprocess
import sys
import time
import warnings

import pytest
import ray
from ray import tune

import tune_sgd
from tests.conftest import ROOT, leftovers, wait_until
from tests.sweeps.test_sweep import counting, quick
from tests.trial import sweeps
from tests.trial.test_patches import Counter
from tune_sgd import SettingsError, sweep
from tune_sgd.patches import tune as patches
from tune_sgd.patches.tune import base
from tune_sgd.storage.store import opened

ONE = {"space": {"lr": 0.1}, "metric": "val_loss", "max_iterations": 1}


@pytest.fixture
def handlers():
    """Python's own for Ctrl-C, and one of the user's for Slurm's signal."""
    mine = {signal.SIGINT: signal.default_int_handler, signal.SIGUSR1: lambda *_: None}
    before = {number: signal.signal(number, handler) for number, handler in mine.items()}
    yield mine
    for number, handler in before.items():
        signal.signal(number, handler)


def test_the_signals_are_the_users_again(small_ray, tmp_path, handlers):
    sweep(quick(), path=tmp_path, **ONE)
    assert {number: signal.getsignal(number) for number in handlers} == handlers


@pytest.mark.slow
@pytest.mark.parametrize("during", ["a step", "the shutdown"])
def test_a_second_ctrl_c_leaves_no_worker(small_ray, tmp_path, handlers, during):
    def train(config, trial):
        for epoch in trial.epochs():
            time.sleep(200 * (epoch > 0 and not (tmp_path / "go on").exists()))
            trial.report(val_loss=1)

    class Impatient(tune.Callback):
        def on_trial_save(self, **_):
            assert leftovers()
            signal.raise_signal(signal.SIGINT)
            if during == "a step":
                signal.raise_signal(signal.SIGINT)
            else:
                # Tune waits 5 s for a trial that is in the middle of an iteration.
                self.second = subprocess.Popen(["sh", "-c", f"sleep 1; kill -INT {os.getpid()}"])

    trainable = tune_sgd.as_trainable(train, num_workers=2)
    call = {"path": tmp_path / "sweep", "metric": "val_loss", "max_iterations": 2}
    with pytest.raises(KeyboardInterrupt) as interrupt:
        sweep(trainable, callbacks=[Impatient()], **call)
    assert interrupt.traceback[-1].name != "_run", "Tune ended by itself"
    assert wait_until(lambda: not leftovers(), 10), leftovers()
    (tmp_path / "go on").touch()
    assert sweep(trainable, **call).history["training_iteration"].tolist() == [1, 2]


def test_no_workaround_starts_in_another_tune_run(small_ray, bare_tune, tmp_path):
    patches.install()
    base.install(*base.WORKAROUNDS)
    # A workaround is a generator function, so this sees one start, whatever it would then do.
    codes = {each.around.__code__ for each in base.WORKAROUNDS.values()}
    started = set()
    pbt = tune.schedulers.PopulationBasedTraining(
        "training_iteration", "score", "max", 1, hyperparam_mutations={"lr": [1, 2]}, synch=True
    )

    def started_by(trainable, **options):
        sys.setprofile(lambda frame, *_: frame.f_code in codes and started.add(frame.f_code))
        try:
            sweeps.run(trainable, tmp_path / trainable.__name__, 3, **options)
        finally:
            sys.setprofile(None)
        return started

    assert not started_by(Counter, num_samples=2, scheduler=pbt)
    assert started_by(quick(), config={"lr": 1})


def test_a_stopper_is_asked_once_in_each_of_tunes_passes(small_ray, bare_tune, tmp_path):
    class Counting(tune.Stopper, tune.Callback):
        asked = passes = results = 0

        def __call__(self, trial_id, result):
            self.results += 1
            return True

        def stop_all(self):
            self.asked += 1
            return False

        def on_step_end(self, **_):
            self.passes += 1

    patches.install()
    base.install(*base.WORKAROUNDS)
    for trainable, extra in [(Counter, 0), (quick(), 1)]:
        counts = Counting()
        sweeps.run(trainable, tmp_path, config={"lr": 1}, stop=counts, callbacks=[counts])
        # For our trials also after each result, which may be the model that ends the sweep.
        assert counts.asked == counts.passes + extra * counts.results


def test_our_pbt_hides_tunes_advice_from_its_own_run_alone(small_ray, tmp_path):
    before = list(warnings.filters)
    pbt = tune_sgd.PopulationBasedTraining(hyperparam_mutations={"lr": [1, 2]})
    sweep(quick(), scheduler=pbt, path=tmp_path, **ONE)
    assert [each for each in warnings.filters if each not in before and "PBT" in str(each)] == []


@pytest.mark.parametrize("front", ["sweep", "tune.run"])
def test_sweeps_of_one_name_and_second_keep_their_own_trials(
    small_ray, tmp_path, monkeypatch, front
):
    monkeypatch.setattr("ray.tune.utils.date_str", lambda: f"one-second-{front}")
    for parent in "ab":
        if front == "sweep":
            sweep(quick(), path=tmp_path / parent / "sweep", **ONE)
        else:
            sweeps.run(quick(), tmp_path / parent, 1, config={"lr": 1})
    assert [len(list(tmp_path.glob(f"{p}/sweep/*/result.json"))) for p in "ab"] == [1, 1]


def test_ray_client_is_refused(small_ray, tmp_path, monkeypatch):
    monkeypatch.setattr(ray.util.client.ray, "is_connected", lambda: True)
    with pytest.raises(SettingsError, match=r"Ray Client.*ray job submit"):
        sweep(quick(counting), path=tmp_path, **ONE)


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP])
def test_a_folder_that_cannot_be_locked_is_used_with_a_warning(tmp_path, monkeypatch, number):
    def no_locks(*args):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", no_locks)
    with pytest.warns(UserWarning, match="cannot be locked"), opened(tmp_path) as store:
        store.add("sweep", format=1, about={})
    assert store.ledger.events


def test_importing_sweep_leaves_matplotlib_out():
    check = "import sys; from tune_sgd import sweep; assert 'matplotlib' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], cwd=ROOT, check=True)

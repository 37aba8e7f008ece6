"""Real kills of real processes and actors. An unbroken run is the oracle."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
import ray
from ray import tune

from tests import toys
from tests.conftest import BIG_RAY, ROOT, is_alive, leftovers, wait_until
from tests.faults import fired, with_faults
from tests.quick_trainer import QuickTrainer
from tests.toys import BUCKETS, PLAIN, REGRESSION, assert_close, plain_training, weights
from tests.trial import sweeps
from tune_sgd import PyTorchTrainer, ReplicaError, TuneSGDError, load_model
from tune_sgd.utils.serialization import Serialized

pytestmark = pytest.mark.slow
STUCK = r"(?s)Rank 1 on .* is stuck.*timeout_s=3.*in stuck_in_here"


@pytest.fixture(params=["processes", pytest.param("actors", marks=pytest.mark.ray)])
def any_trainer(request):
    """The trainer's class, for each launcher."""
    if request.param == "processes":
        return QuickTrainer
    request.getfixturevalue("start_ray")(BIG_RAY)
    return PyTorchTrainer


def pids(trainer):
    return trainer.apply_all_workers(os.getpid)


@pytest.mark.parametrize(
    ("settings", "faults"),
    [
        (
            {"num_workers": 2, "backend": "gloo", "dataloader_config": {"num_workers": 1}},
            [("train", 9, 0, "kill"), ("validate", 18, 1, "kill")],
        ),
        ({"num_workers": 4}, [("train", 7, 1, "kill"), ("train", 7, 3, "kill")]),
        ({"num_workers": 2, "strategy": "ps"}, [("train", 2, 1, "kill"), ("save", 18, 0, "kill")]),
        ({"num_workers": 4, "backend": "gloo", **BUCKETS}, [("train", 9, 2, "kill")]),
    ],
)
def test_a_recovered_run_equals_an_unbroken_one(trainer, tmp_path, settings, faults):
    def calls(run):
        return [run.train(5), run.train(), run.validate(), run.train(3)]

    settings = settings | {"batch_size": 6}
    unbroken = trainer(**settings, config={"dropout": 0.2})
    expected = [toys.scores(result) for result in calls(unbroken)]
    # Far above the test's time limit: a death must be noticed, not waited out.
    settings = REGRESSION | settings | {"timeout_s": 1800, "max_retries": 2}
    with QuickTrainer(**settings, **with_faults(tmp_path, *faults, dropout=0.2)) as run:
        before = pids(run)
        results = calls(run)
        assert fired(tmp_path) == len(faults)
        assert results[-1]["restarts"] in (len({fault[:2] for fault in faults}), len(faults))
        kept = [rank for rank, pid in enumerate(pids(run)) if pid == before[rank]]
        assert kept == sorted(set(range(len(before))) - {fault[2] for fault in faults})
        exact = settings.get("backend") != "gloo" or len(before) == 2
        assert_close(run, weights(unbroken), tolerance=0 if exact else 1e-6)
        for result, scores in zip(results, expected, strict=True):
            assert toys.scores(result) == pytest.approx(scores, rel=0, abs=0 if exact else 1e-6)


def test_a_death_between_calls_and_then_one_too_many(any_trainer, tmp_path):
    with any_trainer(**REGRESSION, **PLAIN, num_workers=2) as run:
        run.train(4)
        assert run._session._recovery.snapshot is None, (
            "max_retries=0 must spend nothing on snapshots"
        )
        os.kill(pids(run)[0], signal.SIGKILL)
        assert run.train(max_retries=1)["restarts"] == 1
        assert_close(run, plain_training())

        os.kill(pids(run)[1], signal.SIGKILL)
        with pytest.raises(ReplicaError, match=r"(?s)Rank 1 on .* died.*max_retries") as raised:
            run.train()
        assert raised.value.rank == 1
        assert wait_until(lambda: not leftovers())
        with pytest.raises(TuneSGDError, match="loss of a replica"):
            run.save(tmp_path / "run.pt")


def test_a_death_in_a_save_and_a_rank_that_stays_blocked(tmp_path):
    faults = with_faults(tmp_path, ("train", 6, 0, "stick"), ("train", 6, 1, "kill"))
    with QuickTrainer(**REGRESSION, **PLAIN, **faults, num_workers=2, max_retries=1) as run:
        before = pids(run)
        assert run.train()["restarts"] == 1
        assert fired(tmp_path) == 2
        assert not set(before) & set(pids(run))

        def die_in_the_next_save(operator):
            operator.config["faults"].append(("save", 18, 0, "kill"))

        code = Serialized.of(die_in_the_next_save, "fn")
        run._session.read(lambda runner: runner.call_with_operator(code))
        run.save(tmp_path / "run.pt")
        assert fired(tmp_path) == 3
    assert_close(toys.flat(load_model(tmp_path / "run.pt", toys.mlp)), plain_training())


@pytest.mark.parametrize(
    ("any_trainer", "backend", "fault", "message"),
    [
        ("processes", "shm", "stick", STUCK),
        pytest.param("actors", "gloo", "stick", STUCK, marks=pytest.mark.ray),
        pytest.param(
            "actors",
            "shm",
            "freeze",
            "Rank 1 on .* is stuck or cut off.*timeout_s=3",
            marks=pytest.mark.ray,
        ),
    ],
    indirect=["any_trainer"],
)
def test_a_slow_rank_is_tolerated_and_a_stuck_one_named(
    any_trainer, tmp_path, backend, fault, message
):
    faults = with_faults(tmp_path, ("train", 1, 0, "dawdle"), ("train", 3, 1, fault))
    run = any_trainer(**REGRESSION | {"timeout_s": 3}, **faults, num_workers=2, backend=backend)
    run.train(2)
    with pytest.raises(ReplicaError, match=message) as raised:
        run.train()
    assert (raised.value.rank, fired(tmp_path)) == (1, 2)


def test_resizing_keeps_the_run(big_ray):
    with PyTorchTrainer(**REGRESSION, **PLAIN, num_workers=0) as run:
        sizes = []
        for count in (1, 3, 2):
            run.train(3)
            before = pids(run)
            run.resize(count)
            sizes.append(run.train(2)["num_workers"])
            assert count != 3 or pids(run)[0] == before[0]
        assert wait_until(lambda: ray.available_resources()["CPU"] == 7)
        with pytest.raises(TuneSGDError, match="needs 10 CPUs"):
            run.resize(10)
        run.train()
        assert sizes == [1, 3, 2]
        assert_close(run, plain_training())


def test_a_failed_start_leaves_nothing(any_trainer):
    with pytest.raises(ReplicaError, match="ZeroDivisionError"):
        any_trainer(**REGRESSION, num_workers=2, initialization_hook=lambda: 1 / 0)
    assert wait_until(lambda: not leftovers())


@pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGUSR1, InterruptedError)]
)
def test_ctrl_c_or_a_raising_handler_leaves_nothing(any_trainer, request, number, error):
    driver = os.getpid()

    def handle(*_):
        raise error

    # Set even for SIGINT, which a shell's background job inherits as ignored.
    inherited = signal.signal(number, handle)
    request.addfinalizer(lambda: signal.signal(number, inherited))

    def interrupt(config):
        class Interrupting(toys.Stream):
            def __iter__(self):
                if os.environ["RANK"] == "0":
                    os.kill(driver, number)
                while True:
                    yield from super().__iter__()

        return Interrupting(toys.points(8))

    settings = REGRESSION | {"data_creator": interrupt, "dataloader_config": {"num_workers": 1}}
    run = any_trainer(**settings, num_workers=2)
    with pytest.raises(error):
        run.train()
    assert wait_until(lambda: not leftovers())


def test_trials_recover_retry_and_fail_alone(big_ray, tmp_path):
    folders = [tmp_path / name for name in ("killed", "raises", "coordinator")]
    for folder in folders:
        folder.mkdir()
    configs = [
        with_faults(folders[0], ("train", 20, 0, "kill"))["config"],
        with_faults(folders[1], ("train", 20, 1, "raise"))["config"],
        with_faults(folders[2])["config"],
    ]

    class Mortal(sweeps.trainable(**PLAIN, **with_faults(tmp_path), num_workers=2, max_retries=1)):
        def step(self):
            proof = folders[2] / "fired-0"
            if self.iteration == 1 and not self.config["config"]["faults"] and not proof.exists():
                proof.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().step()

    analysis = sweeps.run(
        Mortal,
        tmp_path,
        2,
        config={"config": tune.grid_search(configs)},
        max_failures=1,
        max_concurrent_trials=1,
        checkpoint_config=tune.CheckpointConfig(checkpoint_frequency=1),
    )
    assert [fired(folder) for folder in folders] == [1, 1, 1]
    assert [(t.last_result["restarts"], t.num_failures) for t in analysis.trials] == [
        (1, 0),
        (0, 1),
        (0, 1),
    ]
    assert "Rank 1 on" in str(analysis.trials[1].get_error())
    for trial in analysis.trials:
        assert_close(toys.flat(load_model(trial.checkpoint, toys.mlp)), plain_training(epochs=2))


def test_a_killed_driver_leaves_no_plain_process():
    script = (
        "import os, sys; from tests import toys; from tests.quick_trainer import QuickTrainer\n"
        "run = QuickTrainer(**toys.REGRESSION, num_workers=2)\n"
        "print('ray' in sys.modules, *run.apply_all_workers(os.getpid), flush=True)\n"
        "run.train(10**9)"
    )
    command = [sys.executable, "-c", script]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as driver:
        imported_ray, *ranks = driver.stdout.readline().split()
        family = [psutil.Process(int(pid)) for pid in ranks]
        driver.kill()
    assert (imported_ray, len(family)) == ("False", 2)
    assert wait_until(lambda: not any(map(is_alive, family)))


def test_a_killed_driver_leaves_nothing(big_ray):
    address = ray.get_runtime_context().gcs_address
    script = (
        f"import ray; ray.init(address='{address}')\n"
        "from tests import toys; from tune_sgd import PyTorchTrainer\n"
        "loader = {'num_workers': 1}\n"
        "run = PyTorchTrainer(**toys.REGRESSION, num_workers=2, dataloader_config=loader)\n"
        "run.train(1); print('ready', flush=True); run.train(10**9)"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=ROOT, stdout=subprocess.PIPE, text=True
    ) as driver:
        assert "ready\n" in driver.stdout
        family = [
            p
            for p in psutil.Process().children(recursive=True)
            if "ReplicaActor" in p.name() + "".join(p.cmdline())
        ]
        driver.kill()
    assert len(family) >= 2
    assert wait_until(lambda: not any(map(is_alive, family)))

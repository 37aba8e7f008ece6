"""Running out of memory, by an allocator's error or by the kernel's kill."""

import os
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from ray import tune
from torch import nn

import tune_sgd
from tests.quick_trainer import processes
from tests.sweeps.studies import Counting, iterate
from tests.trial import sweeps
from tune_sgd.errors import OUT_OF_MEMORY, ReplicaLostError, ReplicaMemoryError
from tune_sgd.pool.watch import Watch
from tune_sgd.sweeps.messages import Ended
from tune_sgd.utils import memory


class Hungry(nn.Identity):
    """Has room for `most` samples. With `statistics`, it dies as if the kernel had killed it."""

    def __init__(self, config):
        super().__init__()
        self.config = config

    def forward(self, inputs):
        config = self.config
        is_late = "late" not in config or Path(config["late"]).exists()
        if (
            len(inputs) > config.get("most", 99)
            and is_late
            and os.getenv("RANK") != config.get("spared")
        ):
            if "statistics" in config:
                file = Path(config["statistics"])
                file.write_text(
                    f"oom_kill {int(file.read_text().split()[1]) + config['counted']}\n"
                )
                os.kill(os.getpid(), signal.SIGKILL)
            torch.empty(1 << 60, dtype=torch.uint8)
        return inputs


class Centred(nn.Module):
    def forward(self, inputs):
        return inputs - inputs.mean(0)


class Noisy(nn.Module):
    def forward(self, inputs):
        return inputs + torch.randn_like(inputs)


LAYERS = {"plain": nn.Tanh, "norm": lambda: nn.BatchNorm1d(8), "dropout": nn.Dropout}
LAYERS |= {"centred": Centred, "noisy": Noisy}


def model(config):
    layer = LAYERS[config.get("layer", "plain")]()
    return nn.Sequential(nn.Linear(4, 8), layer, Hungry(config), nn.Linear(8, 1))


@pytest.fixture
def by_hand(tmp_path, monkeypatch):
    """Makes trials on plain processes."""
    made = []
    (tmp_path / "vmstat").write_text("oom_kill 3\n")
    monkeypatch.setattr(memory, "STATISTICS", tmp_path / "vmstat")

    def make(workers=1, **config):
        class OnProcesses(
            sweeps.trainable(model_creator=model, num_workers=workers, batch_size=32)
        ):
            _launcher_class = processes.ProcessLauncher

        made.append(OnProcesses({"spared": "1"} | config))
        return made[-1]

    yield make
    for each in made:
        each.stop()


@pytest.mark.parametrize(("workers", "is_killed"), [(1, False), (2, False), (2, True)])
def test_halved_micro_batches_learn_the_same(by_hand, tmp_path, workers, is_killed):
    kill = {"statistics": str(memory.STATISTICS), "counted": 1} if is_killed else {}
    roomy = by_hand()
    tight = by_hand(workers, most=9, late=str(tmp_path / "late"), **kill)
    for iteration in range(3):
        expected, result = roomy.train(), tight.train()
        assert result["val_loss"] == pytest.approx(expected["val_loss"], rel=1e-4)
        assert result.get("micro_batch_size") == (8 if iteration else None)
        assert result["global_step"] == expected["global_step"]
        (tmp_path / "late").touch()


def test_a_kill_is_seen_however_soon_it_follows_the_call(by_hand, monkeypatch):
    def after_the_replies(watch, replies, *args, **kwargs):
        watch.launcher.wait(replies, len(replies), 60)
        return collect(watch, replies, *args, **kwargs)

    collect = Watch.collect
    monkeypatch.setattr(Watch, "collect", after_the_replies)
    with pytest.raises(ReplicaMemoryError):
        by_hand(most=0, layer="norm", statistics=str(memory.STATISTICS), counted=1).train()


def test_a_restored_trial_halves_from_its_checkpoint(by_hand, tmp_path):
    donor = by_hand(lr=0.001)
    donor.train()
    saved = donor.save(str(tmp_path / "saved"))
    roomy, tight = by_hand(), by_hand(most=9)
    for each in (roomy, tight):
        each.restore(saved)
    assert tight.train()["val_loss"] == pytest.approx(roomy.train()["val_loss"], rel=1e-4)


@pytest.mark.parametrize("layer", ["norm", "dropout", "centred", "noisy"])
def test_nothing_is_halved_that_would_learn_otherwise(by_hand, layer):
    with pytest.raises(ReplicaMemoryError, match="can't allocate memory"):
        by_hand(most=9, layer=layer).train()


@pytest.mark.parametrize(("counted", "error"), [(1, ReplicaMemoryError), (0, ReplicaLostError)])
def test_only_the_kernels_own_kill_is_a_lack_of_memory(by_hand, counted, error):
    with pytest.raises(error):
        by_hand(most=0, layer="norm", statistics=str(memory.STATISTICS), counted=counted).train()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB", True),
        ("torch.AcceleratorError: CUDA error: out of memory", True),
        ("RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`", True),
        ("numpy._core._exceptions._ArrayMemoryError: Unable to allocate 7 TiB", True),
        ("MemoryError", True),
        ("ValueError: the replay buffer is out of memory cells", False),
    ],
)
def test_the_allocators_errors_are_known(text, expected):
    assert memory.is_refused_allocation(text) == expected


def test_a_searcher_gets_the_worst_score_also_after_a_kill(call):
    class Noting(Counting):
        def on_trial_complete(self, trial_id, result=None, error=False):
            self.heard.append((error, result and result["loss"]))

    options = {"space": {}, "num_samples": 3}
    study = call(search=(first := Noting()), **options)
    jobs = study.ask(), study.ask()
    iterate(study, jobs[0], 1)
    study.tell(Ended(jobs[1].trial_id, error=f"ReplicaMemoryError: {OUT_OF_MEMORY}"))
    call(search=(second := Noting()), **options)
    assert first.heard[-1] == second.heard[-1] == (False, 1e30)


def hungry(config, trial):
    if not trial.checking:
        with open(config["log"], "a") as file:
            print(config["size"], os.getpid(), file=file)
    for _ in trial.epochs(2):
        torch.empty(1 << (0 if trial.world_rank else config["size"]), dtype=torch.uint8)
        trial.report(loss=1 / config["size"])


@pytest.mark.slow
def test_a_sweep_retries_nothing_stays_warm_and_says_so(small_ray, tmp_path, capsys):
    trainable = tune_sgd.as_trainable(hungry, num_workers=2, max_retries=2, check=False)
    space = {"size": tune.grid_search([60, 1, 61, 2]), "log": str(tmp_path / "log")}
    tune_sgd.sweep(trainable, space, path=tmp_path, metric="loss", max_failures=2)
    sizes, pids = zip(*map(str.split, (tmp_path / "log").read_text().splitlines()), strict=True)
    assert (sorted(sizes), len(set(pids))) == (sorted(["60", "1", "61", "2"] * 2), 2)
    assert "2 of 4 trials failed, 2 of them for lack of memory" in capsys.readouterr().out
    assert "2 out of memory" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_a_killed_coordinator_is_not_retried(small_ray, tmp_path, monkeypatch):
    (tmp_path / "vmstat").write_text("oom_kill 0\n")
    monkeypatch.setattr(memory, "STATISTICS", tmp_path / "vmstat")
    trainable = sweeps.trainable(model_creator=model, num_workers=0, check=False)
    space = {"most": tune.grid_search([1, 99]), "statistics": str(memory.STATISTICS), "counted": 1}
    goal = {"metric": "val_loss", "max_iterations": 1, "max_failures": 2}
    experiment = tune_sgd.sweep(trainable, space | {"spared": "1"}, path=tmp_path, **goal)
    assert experiment.status()["counts"] == {"out of memory": 1, "finished": 1}
    assert memory.STATISTICS.read_text() == "oom_kill 1\n"


@pytest.mark.slow
def test_a_script_that_runs_out_is_not_retried(small_ray, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("train.py").write_text(
        "import sys, torch\n"
        "size = int(sys.argv[1].partition('=')[2])\n"
        f"print(size, file=open({str(tmp_path / 'log')!r}, 'a'), flush=True)\n"
        "print('loss', len(torch.empty(1 << size, dtype=torch.uint8)))\n"
    )
    trainable = tune_sgd.script.as_trainable(
        "train.py", metrics={"loss": r"loss (\S+)"}, check=False
    )
    space = {"size": tune.grid_search([60, 1])}
    experiment = tune_sgd.sweep(trainable, space, path="results", metric="loss", max_failures=2)
    assert experiment.status()["counts"] == {"out of memory": 1, "finished": 1}
    assert sorted(Path("log").read_text().split()) == ["1", "60"]


@pytest.mark.parametrize(
    ("own", "files", "left"),
    [
        pytest.param(
            "0::/job/step",
            {
                "job/memory.max": "1000",
                "job/memory.stat": "anon 300\nfile 650\nshmem 50",
                "job/step/memory.max": "max",
                "job/step/memory.stat": "anon 200\nfile 650\nshmem 50",
            },
            650,
            id="Slurm's limit is on the job, and cached files give way",
        ),
        pytest.param(
            "5:cpu:/docker/a\n4:memory:/docker/a\n0::/",
            {
                "memory/memory.limit_in_bytes": "900",
                "memory/memory.stat": "rss 1\ntotal_rss 100\ntotal_shmem 20",
            },
            780,
            id="a container under v1 sees its own group as the root",
        ),
        pytest.param(
            "0::/", {"memory.max": "9000", "memory.stat": "anon 1\nshmem 0"}, 5000, id="a full host"
        ),
        pytest.param(None, {}, 5000, id="no cgroups"),
    ],
)
def test_what_is_available_is_within_the_jobs_limit(tmp_path, monkeypatch, own, files, left):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    if own:
        (tmp_path / "own").write_text(f"{own}\n")
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=5000))
    assert memory.available() == left

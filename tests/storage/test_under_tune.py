"""Storage that cannot append, fails for a moment, or is left with a cut checkpoint."""

import contextlib
import errno
import json
import os
import tempfile
import time
from pathlib import Path

import pyarrow.fs
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ray import tune

from tests import toys
from tests.analysis.folders import Sweep
from tests.trial import sweeps
from tune_sgd import load_experiment
from tune_sgd.storage import ledger
from tune_sgd.storage.history_writer import HistoryWriter
from tune_sgd.storage.store import Store
from tune_sgd.utils import files


class Unsteady:
    """A local folder whose writes fail as `faults` says, each after so much of it got through."""

    type_name = "local"

    def __init__(self, faults=(), appends=True, overwrites=True):
        self.faults, self._appends, self._overwrites = list(faults), appends, overwrites
        self.create_dir = pyarrow.fs.LocalFileSystem().create_dir

    def open_output_stream(self, path):
        return self.open(path, "wb")

    def open(self, path, mode, **options):
        if os.path.exists(path) and not (self._appends if "a" in mode else self._overwrites):
            raise PermissionError(errno.EPERM, "Operation not permitted")
        return self._writing(path, mode, **options)

    @contextlib.contextmanager
    def _writing(self, path, mode, **options):
        with open(path, mode, **options) as file:
            start = file.tell()
            yield file
            if self.faults and (part := self.faults.pop(0)) is not None:
                file.truncate(start + int((file.tell() - start) * part))
                raise OSError(errno.EIO, "Input/output error")

    @contextlib.contextmanager
    def mounted(self):
        original = Path.open

        def opened(path, mode="r", *args, **options):
            return self.open(path, mode) if "a" in mode else original(path, mode, *args, **options)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Path, "open", opened)
            patch.setattr(files, "RETRY_WAITS_S", [0, 0])
            yield self


FAULTS = st.lists(st.sampled_from([None, None, 0, 0.4, 1]), max_size=12)


@pytest.mark.filterwarnings("ignore:Cannot write the history")
@pytest.mark.filterwarnings("error:Skipped the damaged")
@given(FAULTS, st.booleans(), st.booleans())
def test_the_history_has_each_row_once(faults, appends, overwrites):
    with tempfile.TemporaryDirectory() as path:
        with Unsteady(faults, appends, overwrites).mounted() as storage:
            for rows in (range(1, 6), range(6, 9)):
                writer = HistoryWriter(storage, f"{path}/a", "a", {"lr": rows[0]})
                for row in rows:
                    writer.add_result({"trial_id": "a", "training_iteration": row})
                while storage.faults and writer._unwritten:
                    writer.flush()
                writer.flush()
        history = load_experiment(path).history
    assert history["training_iteration"].tolist() == [*range(1, 9)]
    assert history["config/lr"].tolist() == [1] * 5 + [6] * 3


@given(FAULTS, st.booleans())
def test_the_ledger_has_each_event_once(faults, appends):
    with tempfile.TemporaryDirectory() as path:
        with Unsteady(faults, appends).mounted():
            store = Store(Path(path))
            for count in range(6):
                store.add("exhausted", num_samples=count)
        events = Store(Path(path)).ledger.events
    assert [event["num_samples"] for event in events] == [*range(6)]


def test_a_sweep_rewinds_a_history_of_several_files(tmp_path):
    with Unsteady(appends=False, overwrites=False).mounted() as storage:
        writer = HistoryWriter(storage, f"{tmp_path}/a", "a", {})
        write_rows(writer, range(1, 5))
    Store(tmp_path).rewind(ledger.TrialRecord("a", {}, "", "checkpoint_2"))
    assert load_experiment(tmp_path).history["training_iteration"].tolist() == [1, 2]


def test_older_files_with_one_start_and_no_timestamp_are_read_and_rewound(tmp_path):
    (tmp_path / "a").mkdir()
    start = {"format": 1, "stint": "x", "trial_id": "a", "config": {}, "parent": None}
    lines = [{"__event__": "start", **start}]
    for row in (1, 2, 3):
        lines.append({"trial_id": "a", "training_iteration": row})
        lines.append({"__event__": "checkpoint", "name": f"c{row}", "of": None, "time_s": 0})
    for number, line in enumerate(lines, time.time_ns()):
        (tmp_path / "a" / f"tune_sgd_history_{number}.jsonl").write_text(f"{json.dumps(line)}\n")
    assert load_experiment(tmp_path).history["training_iteration"].tolist() == [1, 2, 3]
    Store(tmp_path).rewind(ledger.TrialRecord("a", {}, "", "c2"))
    write_rows(HistoryWriter(Unsteady(), f"{tmp_path}/a", "a", {}), [3, 4])
    assert load_experiment(tmp_path).history["training_iteration"].tolist() == [1, 2, 3, 4]


class Outage(Unsteady):
    """While it is down, a full disk takes only empty files, and a lost mount takes nothing."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.is_down, create_dir = kind, False, self.create_dir
        self.create_dir = lambda path: self._refuse("lost") or create_dir(path)

    def open(self, path, mode, **options):
        self._refuse("lost")
        open(path, "ab").close()
        self._refuse("full")
        return super().open(path, mode, **options)

    def _refuse(self, kind):
        if self.is_down and kind == self.kind:
            raise OSError(errno.EIO, kind)


def write_rows(writer, rows):
    for row in rows:
        writer.add_result({"trial_id": "a", "training_iteration": row})
        writer.add_checkpoint(f"checkpoint_{row}", 0)


@pytest.mark.filterwarnings("ignore:Cannot write the history")
@pytest.mark.parametrize("kind", ["full", "lost"])
@pytest.mark.parametrize("stored", [0, 1])
@pytest.mark.parametrize("late", [3, 4, 5])
def test_an_attempt_may_write_after_the_next_has_begun(tmp_path, kind, stored, late):
    """Tune starts a trial again without waiting for its old actor to end."""
    with Outage(kind).mounted() as storage:
        old = HistoryWriter(storage, f"{tmp_path}/a", "a", {"lr": 1})
        write_rows(old, range(1, stored + 1))
        storage.is_down = True
        write_rows(old, range(stored + 1, 3))
        storage.is_down = False
        new = HistoryWriter(storage, f"{tmp_path}/a", "a", {"lr": 2})
        write_rows(new, range(3, late + 1))
        old.flush()
        write_rows(new, range(late + 1, 6))

    def rows():
        history = load_experiment(tmp_path).history
        return history[["training_iteration", "config/lr"]].to_numpy().tolist()

    expected = [[1, 1], [2, 1], [3, 2], [4, 2], [5, 2]]
    assert rows() == expected
    for last in (4, 3, 1):
        Store(tmp_path).rewind(ledger.TrialRecord("a", {}, "", f"checkpoint_{last}"))
        assert rows() == expected[:last]


@pytest.mark.filterwarnings("ignore:Cannot write the history")
@pytest.mark.parametrize("kind", ["full", "lost"])
def test_a_failed_attempts_late_row_does_not_replace_the_retrys(tmp_path, kind):
    Store(tmp_path).add("trial", id="a", config={}, pickled="")
    with Outage(kind).mounted() as storage:
        failed, retry = (HistoryWriter(storage, f"{tmp_path}/a", "a", {}) for _ in range(2))
        storage.is_down = True
        failed.add_result({"trial_id": "a", "training_iteration": 1, "by": "the failed one"})
        storage.is_down = False
        write_rows(retry, [1, 2, 3])
        failed.flush()
    history = load_experiment(tmp_path).history
    assert history["training_iteration"].tolist() == [1, 2, 3]
    assert "by" not in history


def test_a_file_is_on_the_disk_before_it_gets_its_name(trainer, tmp_path, monkeypatch):
    synced, path = [], tmp_path / "run.pt"
    run = trainer(1)
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, path.exists())))
    run.save(path)
    assert synced == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


def test_the_best_checkpoint_is_never_a_cut_one(tmp_path):
    sweep = Sweep(tmp_path)
    saved = sweep.attempt("a", {}, [3, 2, 1], saves=[2, 3])
    os.truncate(saved[3] / "checkpoint.pt", 100)
    with pytest.warns(UserWarning, match="at iteration 3, which has none"):
        assert load_experiment(sweep.snapshot()).best_checkpoint() == saved[2]


def test_a_failed_copy_is_made_again_and_a_cut_checkpoint_is_passed_over(small_ray, tmp_path):
    log = tmp_path / "log"

    def note(event):
        with log.open("a") as file:
            file.write(f"{event}\n")

    class OnBadStorage(sweeps.trainable(num_workers=0, **toys.PLAIN)):
        def setup(self, config):
            from ray.train._internal import storage

            super().setup(config)
            copy, fsync = storage._pyarrow_fs_copy_files, os.fsync

            def cut_once(source, destination, **options):
                copy(source, destination, **options)
                if not log.exists():
                    note(f"full {source}")
                    os.truncate(Path(destination, "checkpoint.pt"), 100)
                    raise OSError(errno.ENOSPC, "No space left on device")

            storage._pyarrow_fs_copy_files = cut_once
            os.fsync = lambda fd: note(f"synced {os.readlink(f'/proc/self/fd/{fd}')}") or fsync(fd)

        def step(self):
            if self.iteration == 3 and "crash" not in log.read_text():
                note("crash")
                latest = Path(self._storage.checkpoint_fs_path, "checkpoint.pt")
                os.truncate(latest, latest.stat().st_size // 2)
                raise OSError("The machine lost power.")
            return super().step()

    every = tune.CheckpointConfig(checkpoint_frequency=1)
    analysis = sweeps.run(OnBadStorage, tmp_path, 4, checkpoint_config=every, max_failures=1)
    assert sweeps.errors(analysis) == [None]
    (trial,), lines = analysis.trials, log.read_text().splitlines()
    assert not Path(lines[0].removeprefix("full ")).exists(), "the temporary copy is left"
    assert f"synced {trial.path}/checkpoint_000000/checkpoint.pt" in lines
    assert (trial.last_result["training_iteration"], trial.last_result["epoch"]) == (4, 4)
    experiment = load_experiment(analysis)
    assert experiment.history["epoch"].tolist() == [1, 2, 3, 3, 4]
    model = experiment.best_model(toys.mlp, "epoch", "max")
    toys.assert_close(toys.flat(model), toys.plain_training(epochs=4))

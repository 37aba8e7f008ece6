"""A sweep deletes and overwrites only what it wrote."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from ray import tune

import tune_sgd
from tests.sweeps.test_sweep import counting, files, quick
from tests.trial import sweeps
from tune_sgd import ReplicaError, SettingsError
from tune_sgd.cli import main
from tune_sgd.storage import ledger, own_files

GRID = {"lr": tune.grid_search([0.1, 0.2, 0.3]), "epochs": 3}
#: What a training function might call its own files.
IN_A_TRIAL = [
    "checkpoint_best/weights",
    "checkpoint_best/checkpoint.pt",
    "checkpoint_9.pt",
    "checkpoint_000009/checkpoint.pt",
    "checkpoint_000001/samples.png",
    "events.out.tfevents.1.mine",
    "params.json",
    "params.pkl",
    "progress.csv",
    "result.json",
    "tune_sgd_history (copy).jsonl",
]


def sweep(train, space=None, **options):
    return tune_sgd.sweep(quick(train), space, **{"metric": "val_loss", "seed": 0} | options)


def write(folder, names):
    for name in names:
        Path(folder, name).parent.mkdir(exist_ok=True)
        Path(folder, name).write_text(f"my {name}\n")


def are_whole(folder, names):
    return all(Path(folder, name).read_text() == f"my {name}\n" for name in names)


def checkpoints(folder):
    return sorted(folder.glob("*/checkpoint_*"))


def test_a_first_sweep_keeps_what_the_folder_held(small_ray, tmp_path, capsys):
    mine = ["searcher-notes.txt", "searcher-1.pkl", "report.html", "experiment_state-notes.txt"]
    mine += ["pbt_global.txt", "copied/result.json", "copied/tune_sgd_history_old.jsonl"]
    write(tmp_path, mine)
    sweep(counting, GRID, path=tmp_path)
    assert are_whole(tmp_path, mine)
    assert f"Report: {tmp_path}/tune_sgd_report.html" in capsys.readouterr().out
    assert "val_loss" in (tmp_path / "tune_sgd_report.html").read_text()
    assert main(["report", str(tmp_path)]) == 0
    assert are_whole(tmp_path, mine)


@pytest.mark.slow
@pytest.mark.parametrize("head", ["as written", "as a release wrote it"])
def test_our_own_report_is_replaced(small_ray, tmp_path, head):
    sweep(counting, {"lr": 0.1}, path=tmp_path, max_iterations=1)
    page = tmp_path / "report.html"
    if head != "as written":
        page.write_text(page.read_text().rpartition("<!-- tune_sgd")[0])
    before = page.read_text()
    sweep(counting, {"lr": 0.1}, path=tmp_path, max_iterations=2)
    assert page.read_text() != before
    assert list(tmp_path.glob("*.html")) == [page]


@pytest.mark.slow
def test_a_report_that_was_edited_is_kept(small_ray, tmp_path):
    sweep(counting, {"lr": 0.1}, path=tmp_path, max_iterations=1)
    page = tmp_path / "report.html"
    page.write_text(edited := page.read_text().replace("<h1>", "<p>My note</p><h1>"))
    sweep(counting, {"lr": 0.1}, path=tmp_path, max_iterations=2)
    assert "My note" in edited == page.read_text()


@pytest.mark.parametrize("front", ["sweep", "tune.run"])
def test_a_copy_of_a_trial_is_no_trial(small_ray, tmp_path, front):
    path = tmp_path / "sweep"
    if front == "sweep":
        sweep(counting, {"lr": 0.1}, path=path, max_iterations=2)
    else:
        sweeps.run(quick(), tmp_path, 2, config={"lr": 0.1})
    shutil.copytree(tune_sgd.load_experiment(path).best_checkpoint().parent, path / "best")
    experiment = tune_sgd.load_experiment(path)
    assert (len(experiment.trials), len(experiment.history)) == (1, 2)
    assert experiment.best_checkpoint().parent.name != "best"


def test_a_searcher_is_not_stored_over_a_file(tmp_path):
    write(tmp_path, ["searcher-1.pkl"])
    for _ in range(2):
        with pytest.raises(SettingsError, match=r"searcher-1\.pkl, which is there already"):
            sweep(counting, {"lr": tune.uniform(0, 1)}, path=tmp_path, search="optuna")
    assert are_whole(tmp_path, ["searcher-1.pkl"])


@pytest.mark.filterwarnings("ignore:.*is your own file")
def test_a_trials_own_files_outlast_pruning_and_a_resume(small_ray, tmp_path):
    def train(config, trial):
        for epoch in trial.epochs():
            if epoch == 0:
                write(trial.folder, IN_A_TRIAL)
            trial.report(val_loss=-epoch)

    sweep(train, path=tmp_path, max_iterations=1, keep=1)
    experiment = sweep(train, path=tmp_path, max_iterations=4)
    folder = experiment.best_checkpoint().parent
    assert are_whole(folder, IN_A_TRIAL)
    assert experiment.history["val_loss"].tolist() == [0, -1, -2, -3]
    # The second has a file of the user's in it.
    assert [file.parent.name[-1] for file in sorted(folder.glob("*/origin.json"))] == ["1", "3"]


def test_tune_run_keeps_them_too_and_says_so(small_ray, tmp_path):
    def train(config, trial):
        write(trial.folder, ["params.json"])
        trial.report(val_loss=1)

    with pytest.warns(UserWarning, match=r"params\.json under .* is your own file"):
        (trial,) = sweeps.run(quick(train), tmp_path).trials
    assert are_whole(trial.path, ["params.json"])
    assert json.loads(Path(trial.path, "result.json").read_text().splitlines()[0])["val_loss"] == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*is your own file")
@pytest.mark.parametrize("search", [None, "optuna"])
def test_starting_afresh_removes_only_our_files(small_ray, tmp_path, search):
    def failing(config, trial):
        write(trial.folder, IN_A_TRIAL if trial.folder.name.endswith("0") else [])
        raise ValueError("before any result")

    call = {"space": {"lr": tune.uniform(0, 1)}, "path": tmp_path, "search": search}
    with pytest.raises(ReplicaError, match="before any result"):
        sweep(failing, num_samples=2, **call)
    first, second = sorted(path for path in tmp_path.iterdir() if path.is_dir())
    experiment = sweep(counting, max_iterations=1, seed=1, **call)
    assert experiment.trials["status"].tolist() == ["TERMINATED"]
    assert are_whole(first, IN_A_TRIAL)
    assert own_files.names_in(first) == set(IN_A_TRIAL)
    assert not second.exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keep", "is_recorded", "count"), [(None, True, 9), (5, True, 5), (None, False, 9)]
)
def test_a_later_call_keeps_what_the_first_was_told_to(
    small_ray, tmp_path, keep, is_recorded, count
):
    call = {"space": GRID, "path": tmp_path}
    sweep(counting, keep=keep, **call)
    if not is_recorded:
        text = (tmp_path / ledger.FILE).read_text()
        assert ', "keep": null' in text
        (tmp_path / ledger.FILE).write_text(text.replace(', "keep": null', ""))
    before = checkpoints(tmp_path)
    sweep(counting, **call)
    assert (checkpoints(tmp_path), len(before)) == (before, count)
    sweep(counting, keep=1, **call)
    assert len(checkpoints(tmp_path)) == 1


def test_further_files_of_a_checkpoint_go_with_it(small_ray, tmp_path):
    class Exporting(quick()):
        def save_checkpoint(self, folder):
            super().save_checkpoint(folder)
            write(folder, ["adapter/weights"])

    tune_sgd.sweep(Exporting, GRID, path=tmp_path, metric="val_loss")
    assert len(checkpoints(tmp_path)) == 3


@pytest.fixture
def staged(tmp_path):
    """Copies a text as a trial's params.json, as Tune's sync would. Returns what is stored."""

    def copy(text):
        (tmp_path / "staging" / "a").mkdir(parents=True, exist_ok=True)
        (tmp_path / "staging" / "a" / "params.json").write_text(text)
        own_files.TuneFiles(tmp_path / "sweep").copy_from(tmp_path / "staging")
        return (tmp_path / "sweep" / "a" / "params.json").read_text()

    return copy


def test_tunes_files_follow_their_changes(staged):
    assert [staged(text) for text in ("one", "two", "three")] == ["one", "two", "three"]


def test_a_copy_that_was_cut_short_is_completed(staged, monkeypatch):
    def half(file, content):
        whole(file, content[:2] if file.name == "params.json" else content)
        if file.name == "params.json":
            raise OSError("No space left")

    whole = Path.write_bytes
    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", half)
        with pytest.raises(OSError, match="No space"):
            staged("one two")
    assert staged("one two three") == "one two three"


def test_a_file_that_the_user_has_written_over_is_theirs(staged, tmp_path):
    staged("one")
    (tmp_path / "sweep" / "a" / "params.json").write_text("mine")
    with pytest.warns(UserWarning, match="is your own file"):
        assert staged("mine, and Tune's next row") == "mine"


def test_a_folder_without_the_list_goes_on(staged, tmp_path):
    staged("one")
    (tmp_path / "sweep" / own_files.LIST_FILE).unlink()
    (tmp_path / "sweep" / "a" / "tune_sgd_history.jsonl").touch()
    assert staged("two") == "two"


@pytest.mark.slow
def test_a_backup_of_a_history_is_neither_cut_nor_read(small_ray, tmp_path):
    first = sweep(counting, {"lr": 0.1}, path=tmp_path, max_iterations=1)
    folder = first.best_checkpoint().parent
    backup = shutil.copy(folder / "tune_sgd_history.jsonl", folder / "tune_sgd_history_old.jsonl")
    with backup.open("a") as file:
        file.write('{"trial_id": "a", "training_iteration": 7}\n')
    before = files(folder)[backup]
    experiment = sweep(counting, {"lr": 0.1}, path=tmp_path, max_iterations=2)
    assert experiment.history["training_iteration"].tolist() == [1, 2]
    assert backup.read_bytes() == before


@pytest.mark.parametrize("front", ["sweep", "tune.run"])
def test_text_in_progress_csv_stays_text(small_ray, tmp_path, front):
    texts = {"sample": "=1+1", "@key": "-A1", "plain": "a = b"}

    def train(config, trial):
        for _ in trial.epochs(2):
            trial.report(val_loss=-1.5, **texts)

    if front == "sweep":
        sweep(train, path=tmp_path / "sweep")
    else:
        sweeps.run(quick(train), tmp_path)
    (file,) = tmp_path.glob("sweep/*/progress.csv")
    rows = list(csv.DictReader(file.read_text().splitlines()))
    cells = [[row[key] for key in ("sample", "'@key", "plain", "val_loss")] for row in rows[:2]]
    assert cells == [["'=1+1", "'-A1", "a = b", "-1.5"]] * 2
    assert tune_sgd.load_experiment(tmp_path / "sweep").history["sample"].tolist() == ["=1+1"] * 2

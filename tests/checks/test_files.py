import json
import os

import numpy as np
import pytest
import torch

from tests.checks.loops import finding, loop


def checked(trials, train):
    return finding(trials.of(train, lr=0.1), "files", {("lr",): [0.1]}, {"lr": 0.1})


def on_first_rank(write):
    def after_epoch(config, trial, model):
        if not trial.world_rank:
            write(config, trial, model)

    return loop(after_epoch=after_epoch)


def save(model, path):
    torch.save(model.state_dict(), path)


def save_whole(model, path):
    save(model, path.with_suffix(".partial"))
    os.replace(path.with_suffix(".partial"), path)


def save_to_file(model, path):
    with open(path, "wb") as file:
        torch.save(model.state_dict(), file)


def save_tensors(model, path):
    from safetensors.torch import save_file

    save_file(model.state_dict(), path)


def save_and_read(model, path):
    path.write_text(json.dumps(model[0].bias.tolist()))
    json.loads(path.read_text())


@pytest.mark.parametrize("write", [save, save_whole, save_to_file, save_tensors, save_and_read])
def test_a_model_at_one_path_is_found_and_the_users_file_is_kept(trials, tmp_path, write):
    if write is save_tensors:
        pytest.importorskip("safetensors")
    (path := tmp_path / "best").write_text("mine")
    found = checked(trials, on_first_rank(lambda config, trial, model: write(model, path)))
    assert found.outcome == "differs"
    assert "At test_files.py" in found.detail
    assert f"writes {path}," in found.detail
    assert [(each, each.read_text()) for each in tmp_path.iterdir()] == [(path, "mine")]


def test_paths_of_a_trials_own_are_fine_and_nothing_is_left(trials, tmp_path):
    def write(config, trial, model):
        save(model, trial.folder / "best.pt")
        save(model, tmp_path / f"{config['lr']:.3f}.pt")
        save(model, tmp_path / f"{trial.folder.name}.pt")
        np.save(tmp_path / "last_bias.npy", model[0].bias.detach())
        with open(tmp_path / "log.txt", "a") as log:
            print(trial.checking, trial.folder, file=log)

    assert checked(trials, on_first_rank(write)).outcome == "same"
    assert [each.name for each in tmp_path.iterdir()] == ["log.txt"]
    for line in (tmp_path / "log.txt").read_text().splitlines():
        is_checking, folder = line.split()
        assert is_checking == "True"
        assert not os.path.exists(os.path.dirname(folder))


def test_a_download_and_a_cache_are_fine_and_stay(trials, tmp_path):
    def train(config, trial):
        if not trial.world_rank:
            if not (tmp_path / "download.pt").exists():
                torch.save(torch.randn(3), tmp_path / "download.pt")
            np.save(tmp_path / "prepared.npy", torch.load(tmp_path / "download.pt"))
            np.load(tmp_path / "prepared.npy")
        loop()(config, trial)

    assert checked(trials, train).outcome == "same"
    assert sorted(each.name for each in tmp_path.iterdir()) == ["download.pt", "prepared.npy"]


def test_what_is_cached_from_a_rehearsals_few_batches_reaches_no_trial(trials, tmp_path):
    def train(config, trial):
        loader = trial.prepare_eval(torch.utils.data.DataLoader(torch.ones(50), 2))
        if not (path := tmp_path / f"{trial.world_rank}.pt").exists():
            torch.save(torch.cat(list(loader)), path)
        else:
            list(loader)
        for _ in trial.epochs(1):
            trial.report(count=len(torch.load(path)), kept=len(trial.cached(torch.load, path)))

    checked(trials, train)
    (row,) = trials.rows()
    assert (row["count"], row["kept"]) == (50, 50)

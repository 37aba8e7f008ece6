"""A split that differs between ranks or after a resume is refused, and nothing else is."""

import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
)

from tests import toys
from tests.function import scripts
from tests.trials import spec_of
from tune_sgd import CheckpointError, SettingsError
from tune_sgd.data.fingerprints import difference, fingerprint_of
from tune_sgd.data.source import describe
from tune_sgd.runners.operator.settings import OperatorSettings
from tune_sgd.settings.groups import DataSettings
from tune_sgd.settings.spec import TrialInfo
from tune_sgd.utils.read_files import ReadFiles, checksum_of

ROWS = torch.randn(3000, 200, generator=torch.Generator().manual_seed(0))


class Holding(Dataset):
    def __init__(self, length, **attributes):
        vars(self).update(attributes, length=length)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        raise AssertionError("A fingerprint loads no sample.")


def hugging_faces(rows):
    datasets = pytest.importorskip("datasets")
    return datasets.Dataset.from_dict({"text": [f"t{n}" for n in range(3000)]}).select(rows)


KINDS = {
    "subset": lambda rows: Subset(Holding(3000), rows.tolist()),
    "tensors": lambda rows: TensorDataset(ROWS[rows].bfloat16(), torch.zeros(len(rows))),
    "wrapped": lambda rows: Holding(len(rows), inner=ConcatDataset([Subset(Holding(3000), rows)])),
    "list": lambda rows: [{"x": ROWS[row], "y": 0} for row in rows],
    "paths": lambda rows: Holding(len(rows), files=[(Path(f"/d/{n}.png"), 0) for n in rows]),
    "texts": lambda rows: Holding(len(rows), texts=rows.astype(str)),
    "frame": lambda rows: Holding(len(rows), frame=pd.DataFrame({"a": rows / 2, "b": "x"})),
    "dict": lambda rows: Holding(len(rows), encodings={"ids": [[n, 1] for n in rows]}),
    "sampler": lambda rows: DataLoader(Holding(3000), sampler=SubsetRandomSampler(rows)),
    "datasets": pytest.param(hugging_faces, marks=pytest.mark.frameworks),
}


def fingerprint(data):
    return fingerprint_of(describe(data, "training", DataSettings(), {}, 0, 1))


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_another_split_has_another_fingerprint(make):
    def split(seed):
        return fingerprint(make(np.sort(np.random.default_rng(seed).permutation(3000)[:2500])))

    assert difference(split(0), split(0)) is None
    assert difference(split(0), split(1))


def test_rounding_folders_caches_and_generators_are_no_difference():
    def data(n):
        return Holding(
            3000,
            rows=ROWS * (1 + n * 1e-7),
            files=[f"/host{n}/{row}.png" for row in range(3000)],
            loaded=[None if n else 1.0] * 3000,
            cache=np.full(3000, n),
            generator=np.random.default_rng(),
        )

    assert difference(fingerprint(data(0)), fingerprint(data(1))) is None


def splitting(config, trial):
    order = np.random.default_rng(config["split"]).permutation(40).tolist()
    data = toys.points(40, classes=3)
    loader = trial.prepare(DataLoader(Subset(data, order[: config.get("size", 30)]), 10))
    validation = trial.prepare_eval(DataLoader(Subset(data, order[30:]), 10))
    for _ in trial.epochs(2):
        trial.report(score=len(loader) + len(validation))


def test_a_functions_split_must_repeat(trials):
    with pytest.raises(SettingsError, match=r"ranks have different.*dataset.indices.*Seed it"):
        trials.of(splitting, 2, split=None).rows()
    trials.of(splitting, 0, split=None).rows(1)
    saved = trials.save()
    with pytest.raises(CheckpointError, match=r"data has changed.*dataset.indices.*Seed it"):
        trials.of(splitting, 0, saved, split=None)
    trials.of(splitting, 0, saved, {"trial": TrialInfo("a", accepts_other_data=True)}, split=None)


def test_a_mutation_may_change_the_training_data_but_not_the_split(trials):
    trials.of(splitting, 0, split=1).rows(1)
    saved = trials.save()
    assert trials.of(splitting, 0, saved, split=1, size=20).rows()[0]["score"] == 3
    with pytest.raises(CheckpointError, match="validation data has changed"):
        trials.of(splitting, 0, saved, split=2)


def test_data_may_grow_with_the_trials_state(trials):
    def train(config, trial):
        labelled = trial.state.setdefault("labelled", [0])
        model, optimizer = trial.prepare(model := toys.classifier({}), toys.sgd(model, {}))
        loader = trial.prepare(DataLoader(Subset(toys.points(9, classes=3), labelled), 9))
        for epoch in trial.epochs(2):
            scripts.one_epoch(model, optimizer, loader)
            labelled.append(epoch + 1)
            trial.report(score=len(labelled))

    trials.of(train, 0).rows(1)
    assert trials.of(train, 0, trials.save()).rows()[0]["score"] == 3


def test_a_trial_of_creators_notices_a_changed_file_but_a_trainer_goes_on(trials, tmp_path):
    def data(config):
        return TensorDataset(*torch.load(tmp_path / "data.pt"))

    spec = spec_of(OperatorSettings, **toys.REGRESSION | {"data_creator": data}, num_workers=0)
    torch.save(toys.points(20).tensors, tmp_path / "data.pt")
    trials.start(spec).rows(1)
    saved = trials.save()
    torch.save(toys.points(20, 1).tensors, tmp_path / "data.pt")
    with pytest.raises(CheckpointError, match="training data has changed"):
        trials.start(spec, saved)
    trials.start(dataclasses.replace(spec, trial=TrialInfo()), saved).rows(1)


def test_the_files_that_are_only_read_are_noted(tmp_path):
    np.savetxt(tmp_path / "input.txt", np.ones(3))
    (tmp_path / "count").write_text("1")
    files = ReadFiles()
    with files.recording():
        np.loadtxt(tmp_path / "input.txt")
        (tmp_path / "count").read_text()
    (tmp_path / "count").write_text("2")
    name = str(tmp_path / "input.txt")
    assert files.checksums() == {name: checksum_of(name)}

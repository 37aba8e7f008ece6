"""A `ray.data.Dataset` as training and validation data, on real Ray."""

import os
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import ray
import torch
from torch import nn

from tests import faults, toys
from tests.quick_trainer import begin, iterate
from tune_sgd import PyTorchTrainer, SettingsError, TrainingOperator, as_trainable, sweep
from tune_sgd.data.ray_rows import RayRows
from tune_sgd.errors import TuneSGDError

ROWS, HELD_OUT = 50, 9


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parquet")
    for name, count, parts in (("train", ROWS, 5), ("validation", HELD_OUT, 2)):
        (folder / name).mkdir()
        for part, ids in enumerate(np.array_split(np.arange(count), parts)):
            pd.DataFrame({"id": ids}).to_parquet(folder / name / f"{part}.parquet")
    return folder


def read(folder, name, **options):
    """A lazy dataset that logs each row that it decodes."""
    inputs, labels = (each.numpy() for each in toys.points(ROWS).tensors)

    def decode(batch):
        with Path(folder, f"{name}.log").open("a") as log:
            log.writelines(f"{each}\n" for each in batch["id"])
        return {"id": batch["id"], "input": inputs[batch["id"]], "labels": labels[batch["id"]]}

    return ray.data.read_parquet(os.path.join(folder, name), **options).map_batches(decode)


def lazy(config):
    shuffle = config.get("shuffle", ray.data.FileShuffleConfig(seed=0))
    return read(config["files"], "train", shuffle=shuffle), read(config["files"], "validation")


class Recording(faults.Faulty):
    def setup(self, config):
        self.seen = []

    def compute_loss(self, batch):
        if self.model.training:
            self.seen.append(batch["id"].tolist())
        return super().compute_loss((batch["input"], batch["labels"]))


def global_batches(trainer):
    """The ids of the batches since the last call. No batch here is smaller than the pool."""

    def take(operator):
        seen, operator.seen = operator.seen, []
        return seen

    return [sum(parts, []) for parts in zip(*trainer.apply_all_operators(take), strict=True)]  # noqa: RUF017


@pytest.mark.release
def test_rows_are_read_once_in_a_new_order_that_outlasts_a_kill_and_a_resize(
    big_ray, files, tmp_path
):
    faulty = faults.with_faults(tmp_path, ("train", 19, 1, "kill"), files=str(files))
    settings = toys.REGRESSION | faulty | {"data_creator": lazy, "training_operator_cls": Recording}
    with PyTorchTrainer(**settings, batch_size=8, num_workers=2, max_retries=1) as trainer:
        result, first = iterate(trainer), global_batches(trainer)
        for name, count in (("train", ROWS), ("validation", HELD_OUT)):
            assert sorted(map(int, (files / f"{name}.log").read_text().split())) == [*range(count)]
        assert sorted(np.concatenate(first)) == [*range(ROWS)]
        batches = [toys.points(ROWS)[ids] for ids in first]
        toys.assert_close(trainer, expected := toys.plain_training(batches))
        inputs, labels = toys.points(ROWS)[:HELD_OUT]
        loss = nn.functional.mse_loss(expected(inputs), labels).item()
        assert (result["val_loss"], result["val_samples"]) == (pytest.approx(loss), HELD_OUT)

        trainer.train(3)
        assert global_batches(trainer) != first[:3]
        path = trainer.save(tmp_path / "run.pt")
        trainer.train(4)
        unbroken = global_batches(trainer), toys.weights(trainer)
        trainer.restore(path)
        trainer.resize(1)
        trainer.train(4)
        assert global_batches(trainer) == unbroken[0]
        toys.assert_close(trainer, unbroken[1])

        trainer.resize(2)
        trainer.train(4)
        path = trainer.save(tmp_path / "run.pt")
        assert (trainer.train(2)["restarts"], faults.fired(tmp_path)) == (1, 1)
        recovered = toys.weights(trainer)
        trainer.restore(path)
        trainer.train(2)
        assert torch.equal(toys.weights(trainer), recovered)

        begin(trainer, **settings | {"config": {"files": files, "shuffle": "files"}}, num_workers=2)
        with pytest.raises(SettingsError, match=r"FileShuffleConfig\(seed=0\)"):
            trainer.train()


def test_a_split_or_sample_with_no_seed_gets_a_warning(big_ray):
    def warnings_by_seed():
        def count(make, seed):
            with warnings.catch_warnings(record=True, action="always") as caught:
                make(ray.data.range(8, override_num_blocks=1), seed)
            return sum("has no seed" in str(each.message) for each in caught)

        ways = [
            lambda rows, seed: rows.train_test_split(0.5, shuffle=True, seed=seed),
            lambda rows, seed: rows.random_sample(0.5, seed=seed).materialize(),
        ]
        return [bool(count(make, seed)) for make in ways for seed in (None, 0)]

    with PyTorchTrainer(**toys.REGRESSION) as trainer:
        assert trainer.apply_all_workers(warnings_by_seed) == [[True, False] * 2]


@pytest.mark.release
def test_a_function_prepares_it_and_scores_alike_on_any_worker_count(big_ray, files, tmp_path):
    # Sorted, since Ray would keep the rows in whatever order their files were listed and read.
    train, validation = (
        each.sort("id").repartition(1).materialize() for each in lazy({"files": str(files)})
    )

    def function(config, trial):
        model = toys.mlp(config)
        optimizer = toys.sgd(model, config)
        *_, batches = trial.prepare(model, optimizer, train, batch_size=7)
        held_out = trial.prepare_eval(validation, batch_size=4)
        for _ in trial.epochs(2):
            for batch in batches:
                optimizer.zero_grad()
                nn.functional.mse_loss(model(batch["input"]), batch["labels"]).backward()
                optimizer.step()
            with torch.no_grad():
                errors = torch.cat([(model(b["input"]) - b["labels"]).square() for b in held_out])
            trial.report(val_loss=errors.mean(), rows=len(trial.gather(errors)))

    pools = [{"num_workers": 1}, {"num_workers": 2, "strategy": "fsdp"}]
    space = {"tune_sgd": ray.tune.grid_search(pools)}
    experiment = sweep(as_trainable(function, seed=7), space, path=tmp_path, metric="val_loss")
    rows = experiment.history.dropna(subset="val_loss")
    alone, together = (rows[rows["num_workers"] == n]["val_loss"].tolist() for n in (1, 2))
    assert together == pytest.approx(alone, rel=1e-5)
    assert alone[1] < alone[0]
    assert set(rows["rows"]) == {HELD_OUT}


@pytest.mark.parametrize("name", ["_execution_idx", "_max_num_blocks_in_streaming_gen_buffer"])
def test_a_setting_that_ray_has_renamed_is_an_error(big_ray, monkeypatch, name):
    dataset = ray.data.range(3)
    monkeypatch.setattr(ray, "__version__", "3.0.0")
    monkeypatch.delattr(dataset.context, name)
    with pytest.raises(TuneSGDError, match=f"differs from what tune_sgd expects.*{name}"):
        next(iter(RayRows(dataset)))


class Plain(TrainingOperator):
    def compute_loss(self, batch):
        return super().compute_loss((batch["input"], batch["labels"]))


@pytest.mark.slow
def test_tasks_that_could_get_no_cpu_are_refused_and_the_fix_works(small_ray, files):
    ready = read(str(files), "train").materialize()
    settings = toys.REGRESSION | {"training_operator_cls": Plain, "num_workers": 2}
    settings["config"] = {"files": str(files)}
    with PyTorchTrainer(**settings | {"data_creator": lambda config: ready}) as trainer:
        assert trainer.train()["train_samples"] == ROWS
        with pytest.raises(SettingsError, match=r"need 1 CPU outside.*materialize\(\)"):
            trainer.apply_all_workers(lambda: ray.data.range(9).materialize())
        with pytest.raises(SettingsError, match="need 1 CPU outside"):
            begin(trainer, **settings | {"data_creator": lazy}).train()


def test_growing_into_the_cpus_of_its_tasks_is_refused(big_ray, files, trainer):
    settings = toys.REGRESSION | {"data_creator": lazy, "config": {"files": str(files)}}
    with pytest.raises(SettingsError, match="max_workers would borrow"):
        begin(trainer(0), **settings, max_workers=2).train()

"""Hugging Face's `datasets`, given to creators as they are."""

import datasets
import pytest
from torch import nn

from tests import toys
from tests.quick_trainer import begin

pytestmark = pytest.mark.frameworks


class Net(nn.Sequential):
    def forward(self, inputs):
        return super().forward(inputs)


def net(config):
    return Net(*toys.mlp(config))


def table(count):
    inputs, labels = (each.tolist() for each in toys.points(count).tensors)
    return datasets.Dataset.from_dict({"raw": inputs, "labels": labels})


def mapped(rows):
    return rows.map(lambda row: {"inputs": row["raw"]}, remove_columns="raw").with_format("torch")


def streaming(rows):
    return mapped(rows.to_iterable_dataset(num_shards=4))


SETTINGS = toys.REGRESSION | {"model_creator": net, "loss_creator": nn.MSELoss, "batch_size": 6}


@pytest.mark.parametrize("kind", [mapped, streaming])
def test_it_trains_as_plain_pytorch_does(trainer, kind):
    data = {"data_creator": lambda config: (kind(table(103)), kind(table(7)))}
    run = trainer(**SETTINGS | data, dataloader_config=toys.IN_ORDER)
    assert (run.train()["train_samples"], run.validate()["val_samples"]) == (103, 7)
    toys.assert_close(run, toys.plain_training())


def test_a_shuffled_stream_with_subprocesses_resumes_on_another_worker_count(trainer, tmp_path):
    data = {"data_creator": lambda config: streaming(table(103)).shuffle(0, buffer_size=16)}
    settings = SETTINGS | data | {"dataloader_config": {"num_workers": 2}}
    run = trainer(**settings)
    assert run.train()["train_samples"] == 103
    run.train(5)
    path = run.save(tmp_path / "run.pt")
    run.train()
    unbroken = toys.weights(run)
    run.resize(1)
    begin(run, **settings).restore(path)
    run.train()
    toys.assert_close(run, unbroken)

import random
import resource
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import Dataset

from tests import toys
from tests.toys import PLAIN, assert_close, plain_training, weights
from tune_sgd import CheckpointError, TrainingOperator, load_model

FORMAT_1 = Path(__file__).parent.parent / "data" / "format_1.pt"


class Augmented(Dataset):
    def __init__(self, config):
        self.points = toys.points(40)

    def __len__(self):
        return 40

    def __getitem__(self, index):
        inputs, target = self.points[index]
        return inputs + torch.randn(4) * np.random.rand() * random.random(), target


class Counting(TrainingOperator):
    def setup(self, config):
        self.state = {"steps": 0, "noise": np.zeros(2)}
        self.offset = torch.randn(())  # Outside the state: only the seed can bring it back.

    def compute_loss(self, batch):
        self.state["steps"] += 1
        return super().compute_loss([batch[0] + self.offset / self.state["steps"], batch[1]])

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        assert isinstance(state["noise"], np.ndarray)
        self.state = state


EVERYTHING_RANDOM = {
    "data_creator": Augmented,
    "dataloader_config": {"num_workers": 2},
    "config": {"dropout": 0.3},
    "optimizer_creator": lambda model, config: torch.optim.Adam(model.parameters(), 0.01),
    "scheduler_creator": lambda optimizer, _: lr_scheduler.OneCycleLR(optimizer, 0.05, 20),
    "scheduler_step_freq": "batch",
    "batch_size": 6,
}


@pytest.mark.parametrize(
    "settings",
    [
        {"num_workers": 2, "backend": "gloo", "training_operator_cls": Counting},
        {"num_workers": 3, "model_creator": toys.batch_norm_mlp},
        {"num_workers": 0, "precision": "fp16"},
    ],
)
def test_a_resume_in_an_epoch_is_bit_for_bit(trainer, tmp_path, settings):
    whole, first = (trainer(**EVERYTHING_RANDOM, **settings) for _ in range(2))
    whole.train(10)
    expected = toys.scores(whole.train(8))
    first.train(10)
    first.save(tmp_path / "run.pt")
    second = trainer(**EVERYTHING_RANDOM, **settings, seed=99)
    second.restore(tmp_path / "run.pt")
    first.train(3)
    first.restore(tmp_path / "run.pt")
    for run in (second, first):
        result = run.train(8)
        assert (toys.scores(result), result["seed"]) == (expected, 7)
        assert_close(run, weights(whole), tolerance=0)


@pytest.mark.parametrize("num_workers", [0, 3])
def test_a_state_loads_at_another_worker_count_and_stays_a_copy(trainer, num_workers):
    first, second = trainer(0, **PLAIN), trainer(num_workers, **PLAIN)
    first.train(7)
    state = first.state_dict()
    first.train()
    for _ in range(2):
        second.load_state_dict(state)
        second.train()
        assert_close(second, plain_training())


def test_the_file_opens_with_torch_alone_and_fits_the_bare_module(trainer, tmp_path):
    run = trainer(config={"width": np.int64(5), "activation": nn.Tanh})
    run.train()
    path = run.save(tmp_path / "new folder" / "é.pt")
    model = toys.mlp({"width": 5})
    model.load_state_dict(torch.load(path, weights_only=True)["models"][0], strict=True)
    assert_close(run, model, tolerance=0)
    assert_close(run, load_model(path, toys.mlp), tolerance=0)

    def needs_a_class(config):
        return config.get("activation", nn.ReLU) and toys.mlp(config)

    with pytest.raises(CheckpointError, match=r"reads 'activation'.*config="):
        load_model(path, needs_a_class)
    assert not load_model(path, needs_a_class, {"activation": nn.Tanh}).training


class Refusing(TrainingOperator):
    def load_state_dict(self, state):
        raise KeyError("average")


def save_other(**settings):
    return lambda trainer, path: trainer(0, **settings).save(path)


def edit(change):
    def write(trainer, path):
        trainer(0).save(path)
        torch.save(change(torch.load(path)), path)

    return write


def truncate(trainer, path):
    trainer(0).save(path)
    path.write_bytes(path.read_bytes()[:-200])


@pytest.mark.parametrize(
    ("write", "settings", "cause"),
    [
        (lambda trainer, path: None, {}, "no such file"),
        (truncate, {}, "truncated"),
        (lambda trainer, path: path.write_text("hello"), {}, "not a tune_sgd checkpoint"),
        (lambda trainer, path: torch.save(nn.Linear(1, 1), path), {}, "not a tune_sgd checkpoint"),
        (edit(lambda state: state["models"][0]), {}, "not a tune_sgd checkpoint"),
        (edit(lambda state: state | {"tune_sgd_format": 4}), {}, "format 4.*Upgrade"),
        (edit(lambda state: {"tune_sgd_format": 1}), {}, "lacks config"),
        (
            save_other(config={"width": 3}),
            {},
            r"another architecture \(0.weight has shape \(3, 4\)",
        ),
        (save_other(optimizer_creator=EVERYTHING_RANDOM["optimizer_creator"]), {}, "Adam.*SGD"),
        (save_other(training_operator_cls=Counting), {}, "no load_state_dict"),
        (save_other(), {"training_operator_cls": Refusing}, "KeyError.'average'"),
    ],
)
def test_a_bad_file_is_named_and_changes_nothing(trainer, tmp_path, write, settings, cause):
    path = tmp_path / "bad.pt"
    write(trainer, path)
    run = trainer(**PLAIN, **settings)
    run.train(5)
    with pytest.raises(CheckpointError, match=f"{path}: .*{cause}"):
        run.restore(path)
    run.train()
    assert_close(run, plain_training())


def fill_the_disk(operator):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))


def spoil_the_state(operator):
    operator.state["file"] = Path()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(fill_the_disk, "full disk"), (spoil_the_state, r"\['file'\] is a \w*Path")],
)
def test_a_failed_save_leaves_the_earlier_file_whole(trainer, tmp_path, fault, cause):
    path = tmp_path / "run.pt"
    run = trainer(training_operator_cls=Counting)
    run.save(path)
    earlier = path.read_bytes()
    run.train()
    run.apply_all_operators(fault)
    with pytest.raises(CheckpointError, match=f"{path}: .*{cause}"):
        run.save(path)
    assert path.read_bytes() == earlier
    assert list(tmp_path.iterdir()) == [path]
    assert run.train()["epoch"] == 2


def test_saving_onto_a_folder_says_so(trainer, tmp_path):
    with pytest.raises(CheckpointError, match="Is a directory"):
        trainer(0).save(tmp_path)


def step_decay(optimizer, config):
    return lr_scheduler.StepLR(optimizer, 4, 0.5)


@pytest.mark.parametrize("config", [{}, {"unrelated": 1}])
def test_format_1_still_opens(trainer, config):
    """The file holds the first 7 steps of this run. It must never be written again."""
    run = trainer(scheduler_creator=step_decay, scheduler_step_freq="batch", config=config, **PLAIN)
    run.restore(FORMAT_1)
    assert run.train()["train_batches"] == 11
    assert_close(run, plain_training(scheduler_creator=step_decay))
    assert load_model(FORMAT_1, toys.mlp)[0].weight.shape == (8, 4)

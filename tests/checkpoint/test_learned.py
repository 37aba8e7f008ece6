"""Whatever was learned comes back, wherever the user's objects keep it."""

import collections
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from tests import draws, parts, toys
from tests.quick_trainer import QuickSGD
from tests.toys import PLAIN, assert_close, weights
from tune_sgd import CheckpointError, TrainingOperator, load_model

FORMAT_2 = Path(__file__).parent.parent / "data" / "format_2.pt"
CLASSES = {
    "model_creator": toys.classifier,
    "data_creator": toys.class_data,
    "loss_creator": nn.CrossEntropyLoss,
    **PLAIN,
}


def with_temperature(model, config):
    loss = parts.Temperature()
    return loss, torch.optim.Adam([*model.parameters(), *loss.parameters()], 0.02)


def quantized(config):
    from torch.ao import quantization

    model = nn.Sequential(quantization.QuantStub(), nn.Linear(4, 3), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(model)


class OwnHead(draws.OwnStep):
    def setup(self, config):
        self.gain = torch.ones(3, requires_grad=True)
        self.optimizer.add_param_group({"params": [self.gain]})

    def compute_loss(self, batch):
        return self.criterion(self.model(batch[0]) * self.gain, batch[1])


class Thawing(TrainingOperator):
    def setup(self, config):
        self.model[0].requires_grad_(False)

    def train_epoch(self, iterator, info):
        if self.global_step == 3:
            self.model.requires_grad_(True)
        return super().train_epoch(iterator, info)


class Reporting(parts.WarmUpThen):
    """The operator tells it something that no replay of its steps would."""

    def step(self):
        self.after.eta_min = self.note.floor
        super().step()


def noting(optimizer, config):
    scheduler = Reporting(optimizer)
    scheduler.note = type("Note", (), {})()
    scheduler.note.floor = 0.0
    return scheduler


class Noting(TrainingOperator):
    def train_batch(self, batch, batch_info):
        if self.global_step == 2:
            self.scheduler.note.floor = 0.02
        return super().train_batch(batch, batch_info)


EACH_BATCH = {"scheduler_step_freq": "batch"}
KINDS = {
    "held scheduler": {"scheduler_creator": lambda o, _: parts.WarmUpThen(o), **EACH_BATCH},
    "told scheduler": {"scheduler_creator": noting, "training_operator_cls": Noting, **EACH_BATCH},
    "own layout": {"optimizer_creator": lambda m, _: parts.Nested(m.parameters(), 0.05, 0.9)},
    "inner optimizer": {"optimizer_creator": lambda m, _: parts.Lookahead(m.parameters(), 0.01)},
    "loss parameter": {"optimizer_creator": with_temperature, "loss_creator": None},
    "loss buffer": {"loss_creator": parts.Annealed},
    "operator's parameter": {"training_operator_cls": OwnHead},
    "pending gradients": {"training_operator_cls": draws.Accumulating},
    "growing buffer": {"model_creator": lambda _: parts.Remembering()},
    "quantization": {"model_creator": quantized},
    "thawed": {"training_operator_cls": Thawing},
}


@pytest.mark.filterwarnings("ignore:.*(deprecated|reduce_range)")
@pytest.mark.parametrize("kind", KINDS)
def test_a_restored_run_equals_an_unbroken_one(trainer, tmp_path, kind):
    whole, fresh = (trainer(**CLASSES | KINDS[kind]) for _ in range(2))
    whole.train(3), whole.train(4), whole.validate()
    path = whole.save(tmp_path / "run.pt")
    assert_close(whole, load_model(path, (CLASSES | KINDS[kind])["model_creator"]), tolerance=0)
    expected = toys.scores(whole.train(6)), weights(whole)
    for run in (fresh, whole):
        run.restore(path)
        assert toys.scores(run.train(6)) == expected[0]
        assert_close(run, expected[1], tolerance=0)


@pytest.mark.parametrize("kind", ["loss parameter", "operator's parameter"])
@pytest.mark.parametrize("way", [{}, toys.BUCKETS])
def test_a_parameter_outside_the_model_is_averaged(trainer, kind, way):
    alone, three = (trainer(count, **CLASSES | KINDS[kind], **way) for count in (0, 3))
    alone.train(), three.train()
    assert_close(three, weights(alone))


def test_recovery_brings_all_of_it_back(trainer):
    settings = (
        CLASSES | KINDS["loss parameter"] | KINDS["pending gradients"] | KINDS["held scheduler"]
    )
    whole, killed = trainer(**settings), trainer(**settings, max_retries=1)
    whole.train(7), killed.train(7)
    os.kill(killed.apply_all_workers(os.getpid)[1], signal.SIGKILL)
    whole.train()
    assert killed.train()["restarts"] == 1
    assert_close(killed, weights(whole), tolerance=0)


def test_the_config_still_decides_what_such_objects_are_built_with(trainer):
    def make(**config):
        return trainer(
            0,
            **CLASSES | {"loss_creator": lambda c: parts.Annealed(c["gain"])},
            optimizer_creator=lambda m, c: parts.Lookahead(m.parameters(), c["lr"], c["pull"]),
            scheduler_creator=lambda o, _: parts.WarmUpThen(o, 100),
            config=config,
            **EACH_BATCH,
        )

    def facts(op):
        built = (
            op.criterion.gain.item(),
            op.optimizer.inner.param_groups[0]["lr"],
            op.optimizer.pull,
        )
        return built, (op.criterion.calls, op.optimizer.count, op.scheduler.done)

    donor, clone = make(gain=1.0, lr=0.01, pull=0.5), make(gain=2.0, lr=0.03, pull=0.8)
    donor.train(5)
    clone.load_state_dict(donor.state_dict())
    assert clone.apply_all_operators(facts) == [((2.0, 0.03, 0.8), (5, 5, 5))]


def test_a_mutated_rate_reaches_an_optimizer_with_its_own_layout(trainer):
    def nested(model, config):
        return parts.Nested(model.parameters(), config["lr"], 0.9)

    donor, clone = (trainer(0, optimizer_creator=nested, config={"lr": lr}) for lr in (0.1, 0.02))
    donor.train(2)
    clone.load_state_dict(donor.state_dict())
    assert clone.train(1)["lr"] == 0.02


def test_a_buffer_that_the_config_sizes_is_still_another_architecture(trainer):
    def model(config):
        built = toys.mlp({})
        built.register_buffer("queue", torch.zeros(config["length"]))
        return built

    donor, clone = (trainer(0, model_creator=model, config={"length": n}) for n in (2, 3))
    with pytest.raises(CheckpointError, match=r"queue has shape \(2,\)"):
        clone.load_state_dict(donor.state_dict())


def test_a_warmup_leaves_no_trace_in_a_wrapped_optimizer():
    class Loss(parts.Remembering):
        def forward(self, inputs):
            return super().forward(inputs).square().mean()

    found, batch = [], toys.points(6).tensors[0]
    for warms in (False, True):
        wrapped = KINDS["inner optimizer"]
        with QuickSGD(lambda *_: Loss(), 2, strategy="ddp", seed=1, **wrapped) as sgd:
            if warms:
                sgd.warmup(batch)
            [sgd.step(batch) for _ in range(4)]
            found.append(sgd.for_model(toys.flat))
    assert torch.equal(*found)


Best = collections.namedtuple("Best", "loss epoch")


class Table(dict):
    pass


def typed_state():
    return {
        "counts": collections.defaultdict(list, {np.int64(1): [2]}),
        "nested": collections.defaultdict(lambda: collections.defaultdict(lambda: 0.5)),
        "recent": collections.deque([1.0], maxlen=2),
        "ordered": collections.OrderedDict(a=b""),
        "best": Best(np.float32(0.1), np.float64(2)),
        "seen": frozenset({(1, 2)}),
        "table": Table(dtype=torch.float16, z=1j),
        "learnable": nn.Parameter(torch.ones(1)),
    }


def test_an_operators_state_keeps_its_types(trainer):
    class Keeping(TrainingOperator):
        def setup(self, config):
            self.state = typed_state()

        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state

    def shown(operator):
        state = operator.state
        types = [type(value) for value in state.values()]
        nested = state["nested"]["old"][1], state["nested"]["old"]["new"], state["nested"]["new"][0]
        return types, nested, repr({key: state[key] for key in state if key != "nested"})

    first, second = (trainer(0, training_operator_cls=Keeping) for _ in range(2))
    first.apply_all_operators(lambda op: op.state["nested"]["old"].update({1: 7}))
    second.load_state_dict(first.state_dict())
    (found,), (expected,) = (run.apply_all_operators(shown) for run in (second, first))
    assert [kind.__name__ for kind in found[0]] == [kind.__name__ for kind in expected[0]]
    assert found[1:] == ((7, 0.5, 0.5), expected[2])


def test_a_type_that_cannot_be_rebuilt_is_named(trainer):
    class Late(TrainingOperator):
        def state_dict(self):
            return {"table": Table(a=1)} if self.global_step else {}

        def load_state_dict(self, state):
            assert state == {"table": {"a": 1}}

    run = trainer(0, training_operator_cls=Late)
    run.train(1)
    with pytest.warns(UserWarning, match="A Table in a saved state_dict.* plain dict"):
        run.load_state_dict(run.state_dict())


def test_every_file_has_the_newest_format(trainer):
    plain = trainer(0, scheduler_creator=lambda o, _: lr_scheduler.StepLR(o, 1), **EACH_BATCH)
    growing = trainer(0, **CLASSES | KINDS["growing buffer"])
    plain.train(2), growing.train(2)
    assert [run.state_dict()["tune_sgd_format"] for run in (plain, growing)] == [3, 3]


SAMPLE = CLASSES | KINDS["growing buffer"] | KINDS["inner optimizer"] | KINDS["loss buffer"]


def test_format_2_still_opens(trainer):
    """The file holds the first 7 steps of this run. It must never be written again."""
    run = trainer(0, **SAMPLE)
    run.restore(FORMAT_2)
    run.train()
    creators = {name: SAMPLE[name] for name in ("model_creator", "optimizer_creator")}
    model = toys.initial(creators["model_creator"])
    optimizer, criterion = creators["optimizer_creator"](model, {}), parts.Annealed()
    for inputs, target in DataLoader(toys.class_data({})[0], 6):
        optimizer.zero_grad()
        criterion(model(inputs), target).backward()
        optimizer.step()
    assert_close(run, model)

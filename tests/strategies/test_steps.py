"""Precision, accumulation, clipping, and models that do not use all their parameters."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests import toys
from tests.operator.test_exactness import OwnStep
from tests.toys import BUCKETS, PLAIN, assert_close, plain_training, points, weights
from tune_sgd import SettingsError, TrainingOperator, load_model
from tune_sgd.distributed.shm import communicator as shm


class ScaledStep(TrainingOperator):
    def train_batch(self, batch, batch_info):
        self.optimizer.zero_grad()
        self.scaler.scale(self.compute_loss(batch)).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()


@pytest.mark.parametrize("way", [{}, BUCKETS, {"training_operator_cls": ScaledStep}])
@pytest.mark.parametrize(
    ("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)]
)
def test_half_precision_equals_plain_amp(trainer, precision, dtype, way):
    settings = {"precision": precision, "max_grad_norm": 0.5, **way}
    alone, pair = trainer(0, **settings, **PLAIN), trainer(2, **settings, **PLAIN)
    model = toys.initial()
    optimizer, scaler = (
        toys.sgd(model, {}),
        torch.amp.GradScaler("cpu", enabled=precision == "fp16"),
    )
    for inputs, target in DataLoader(points(103), 6):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype):
            loss = nn.functional.mse_loss(model(inputs), target)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
    # At its first scale fp16 overflows, which the scaler skips and which is no divergence.
    assert not alone.train()["diverged"]
    assert_close(alone, model, tolerance=1e-6)
    assert (toys.flat(model) - toys.flat(plain_training(max_grad_norm=0.5))).abs().max() > 1e-5
    before = pair.validate()["val_loss"]
    assert not pair.train()["diverged"]
    assert pair.validate()["val_loss"] < before / 2
    assert weights(pair).isfinite().all()


@pytest.mark.parametrize("way", [{}, BUCKETS, {"training_operator_cls": OwnStep}])
def test_the_averaged_gradient_is_clipped(trainer, way):
    run = trainer(3, max_grad_norm=0.2, **way, **PLAIN)
    run.train()
    assert_close(run, plain_training(max_grad_norm=0.2))


@pytest.mark.parametrize("own_step", [False, True])
def test_micro_batches_accumulate_with_one_exchange_a_step(trainer, own_step):
    class Counting(TrainingOperator):
        def setup(self, config):
            self.sizes, self.exchanges = set(), []
            group = self._tune_sgd.state.strategy.comm
            barrier = group._barrier

            def counting(operation, size):
                self.exchanges += [self.global_step] * (operation == shm._SUM)
                barrier(operation, size)

            group._barrier = counting

        def compute_loss(self, batch):
            self.sizes.add(len(batch[0]))
            return super().compute_loss(batch)

    class Wrapping(Counting):
        def train_batch(self, batch, batch_info):
            return super().train_batch(batch, batch_info)

    # The ranks get 3 and 2 samples, so one makes two passes and the other one.
    run = trainer(
        micro_batch_size=2,
        check=False,  # Its operator would count too.
        training_operator_cls=Wrapping if own_step else Counting,
        **PLAIN | {"batch_size": 5},
    )
    run.train(), run.validate()
    assert_close(run, plain_training(DataLoader(points(103), 5)))
    assert (
        run.apply_all_operators(lambda op: (max(op.sizes), op.exchanges))
        == [(2, list(range(21)))] * 2
    )


@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_one_flat_sum_learns_what_buckets_do_bit_for_bit(trainer, backend):
    class Mixed(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.first = nn.Conv2d(2, 3, (2, 1)).to(memory_format=torch.channels_last)
            self.second = nn.Linear(3, 1).double()

        def forward(self, inputs):
            hidden = self.first(inputs.view(-1, 2, 2, 1)).flatten(1)
            return self.second(hidden.double()).float()

    def fused(model, config):
        return torch.optim.Adam(model.parameters(), 0.01, fused=True)

    shared = PLAIN | {"model_creator": Mixed, "optimizer_creator": fused, "micro_batch_size": 2}
    runs = [trainer(backend=backend, **shared, **way) for way in ({}, BUCKETS)]
    kinds = [
        run.apply_all_operators(lambda op: type(op._tune_sgd.state.strategy).__name__)
        for run in runs
    ]
    assert kinds == [["FlatAllReduceStrategy"] * 2, ["DDPStrategy"] * 2]
    alone = trainer(0, **shared)
    for run in (*runs, alone):
        run.train()
    assert_close(runs[0], weights(runs[1]), tolerance=0)
    assert_close(runs[0], weights(alone))


@pytest.mark.parametrize("backend", ["shm", "gloo"])
@pytest.mark.parametrize("way", [{}, BUCKETS, {"strategy": "ps"}])
def test_complex_weights(trainer, backend, way):
    if way == BUCKETS and torch.__version__ < "2.7":
        pytest.skip("DDP in torch 2.6 cannot broadcast complex weights")

    class Magnitude(nn.Linear):
        def __init__(self, config):
            super().__init__(4, 1, dtype=torch.cfloat)

        def forward(self, inputs):
            return super().forward(inputs.cfloat()).abs()

    run = trainer(model_creator=Magnitude, backend=backend, **way, **PLAIN)
    run.train()
    assert_close(run, plain_training(model_creator=Magnitude))


def frozen_start(config):
    model = toys.mlp(config)
    model[0].requires_grad_(False)
    return model


@pytest.mark.parametrize("way", [{}, BUCKETS])
def test_frozen_parameters_stay_and_may_thaw(trainer, way):
    run = trainer(model_creator=frozen_start, **way, **PLAIN)
    run.train()
    assert_close(run, plain_training(model_creator=frozen_start))
    run.apply_all_operators(lambda operator: operator.model.requires_grad_(True) and None)
    run.train()
    assert not torch.equal(run.get_model()[0].weight, toys.initial()[0].weight)
    weights(run)


class ThawsInLoss(TrainingOperator):
    def compute_loss(self, batch):
        self.model.requires_grad_(True)
        return super().compute_loss(batch)


class ThawsInOwnStep(ThawsInLoss, ScaledStep):
    pass


@pytest.mark.parametrize("way", [{}, BUCKETS, {"training_operator_cls": ThawsInOwnStep}])
def test_a_parameter_may_thaw_in_the_middle_of_a_step(trainer, way):
    way = {"training_operator_cls": ThawsInLoss} | way
    run = trainer(model_creator=frozen_start, **way, **PLAIN)
    run.train()
    assert_close(run, plain_training())


class Routed(nn.Module):
    """Few samples take the rare branch, and none the idle one."""

    def __init__(self, config):
        super().__init__()
        self.common, self.rare, self.idle = (nn.Linear(4, 1) for _ in range(3))

    def forward(self, inputs):
        rare = inputs[:, :1] > 1.2
        output = self.common(inputs)
        return output + rare * self.rare(inputs) if rare.any() else output


@pytest.mark.parametrize(
    "settings", [{}, {"micro_batch_size": 1}, {"training_operator_cls": OwnStep}]
)
def test_unused_parameters(trainer, settings):
    shared = {"model_creator": Routed, "config": {"weight_decay": 0.1}}
    run = trainer(find_unused_parameters=True, **shared, **PLAIN, **settings)
    run.train()
    assert_close(run, plain_training(**shared))


@pytest.mark.parametrize("way", [{}, BUCKETS])
def test_unused_parameters_are_named_unless_they_are_allowed(trainer, way):
    with pytest.raises(SettingsError, match=r"idle\.weight.*find_unused_parameters=True"):
        trainer(model_creator=Routed, **way).train()


def test_sparse_gradients(trainer):
    data = TensorDataset(torch.arange(13) % 5, torch.ones(13, 2))
    shared = {"model_creator": lambda _: nn.Embedding(5, 2, sparse=True), "config": {"momentum": 0}}
    run = trainer(data_creator=lambda config: data, **shared, **PLAIN)
    run.train()
    assert_close(run, plain_training(DataLoader(data, 6), **shared))


def test_a_sparse_gradient_from_no_sparse_module_is_refused(trainer):
    class Lookup(nn.Embedding):
        def forward(self, rows):
            return nn.functional.embedding(rows, self.weight, sparse=True)

    data = TensorDataset(torch.arange(13) % 5, torch.ones(13, 2))
    with pytest.raises(SettingsError, match=r"sparse.*nn\.Embedding"):
        trainer(model_creator=lambda _: Lookup(5, 2), data_creator=lambda _: data).train()


@pytest.mark.parametrize("num_workers", [2, 3])
@pytest.mark.parametrize("way", [{}, BUCKETS, {"strategy": "ps"}])
def test_a_rank_with_no_sample_adds_nothing_though_its_gradient_is_nan(trainer, num_workers, way):
    class Poisoned(TrainingOperator):
        def compute_loss(self, batch):
            return super().compute_loss(batch) * (
                1 if self._tune_sgd.state.step.samples else torch.nan
            )

    # The last batch has one sample.
    run = trainer(num_workers, training_operator_cls=Poisoned, **way, **PLAIN)
    run.train()
    assert_close(run, plain_training())


@pytest.mark.slow
@pytest.mark.parametrize("operator", [TrainingOperator, OwnStep])
def test_a_compiled_model_trains_and_saves_bare(trainer, tmp_path, operator):
    def compiled(config):
        return torch.compile(toys.mlp(config), backend="aot_eager")

    run = trainer(model_creator=compiled, training_operator_cls=operator, **PLAIN)
    run.train()
    assert_close(run, plain_training())
    run.save(tmp_path / "run.pt")
    assert_close(run, load_model(tmp_path / "run.pt", toys.mlp), tolerance=0)
    run.restore(tmp_path / "run.pt")


def test_buffers_that_training_reads_are_alike_after_every_step(trainer):
    class Centred(nn.Linear):
        def __init__(self, config):
            super().__init__(4, 1)
            self.register_buffer("centre", torch.zeros(4))

        def forward(self, inputs):
            self.centre = (self.centre + inputs.mean(0)) / 2
            return super().forward(inputs - self.centre)

    whole, parts = (trainer(model_creator=Centred, check=False) for _ in range(2))
    whole.train(6)
    parts.train(3), parts.train(3)
    assert_close(parts, weights(whole), tolerance=0)

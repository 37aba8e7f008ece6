"""What the user asks for happens in a step or loop of their own too, or they are told."""

import itertools

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from tests import draws, toys
from tests.toys import PLAIN, Stream, assert_close, plain_training, points
from tune_sgd import SettingsError, TrainingOperator


def modes(trainer):
    """The layers that were in eval mode in the last training step."""
    return trainer.apply_all_operators(lambda operator: operator.in_eval)[0]


class NotingModes(TrainingOperator):
    def train_batch(self, batch, batch_info):
        self.in_eval = [name for name, each in self.model.named_modules() if not each.training]
        if self.global_step == self.config.get("freeze_at"):
            self.model[0].requires_grad_(False).eval()
        return super().train_batch(batch, batch_info)


def backbone_and_head(prepare):
    def creator(config):
        model = nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), nn.Linear(4, 1))
        prepare(model)
        return model

    return {"model_creator": creator, "training_operator_cls": NotingModes}


@pytest.mark.parametrize(
    ("prepare", "expected"),
    [
        (lambda model: model[0].requires_grad_(False).eval(), ["0", "0.0", "0.1"]),
        (lambda model: model.eval()[0].requires_grad_(False), ["0", "0.0", "0.1"]),
        (lambda model: model[0][1].eval(), ["0.1"]),
        # A pretrained network arrives in eval mode, and is meant to train.
        (lambda model: model[0].eval(), []),
        (lambda model: model.eval()[0][0].requires_grad_(False), []),
        (lambda model: model[0].requires_grad_(False), []),
    ],
)
def test_a_part_stays_in_eval_mode_if_the_user_meant_that(trainer, prepare, expected):
    run = trainer(0, **backbone_and_head(prepare))
    for _ in range(2):
        run.train(1), run.validate()
        assert modes(run) == expected


def test_the_mode_follows_freezing_and_thawing_through_a_restore(trainer):
    first, second = (trainer(0, **backbone_and_head(id), config={"freeze_at": 1}) for _ in range(2))
    first.train(2), first.validate()
    second.load_state_dict(first.state_dict())
    for run in (first, second):
        run.train(1)
        assert modes(run) == ["0", "0.0", "0.1"]
        run.apply_all_operators(lambda op: op.model.requires_grad_(True) and None)
        run.validate(), run.train(1)
        assert modes(run) == []


def test_a_closures_gradient_is_clipped(trainer):
    run = trainer(training_operator_cls=draws.Closure, max_grad_norm=0.2, **PLAIN)
    run.train()
    assert_close(run, plain_training(max_grad_norm=0.2))


@pytest.mark.parametrize(
    "settings",
    [
        {"max_grad_norm": 1.0},
        {
            "scheduler_step_freq": "update",
            "scheduler_creator": lambda o, _: lr_scheduler.StepLR(o, 1),
        },
    ],
)
def test_a_setting_that_an_update_by_hand_would_miss_is_refused(trainer, settings):
    class ByHand(TrainingOperator):
        def train_batch(self, batch, batch_info):
            self.compute_loss(batch).backward()
            for parameter in self.model.parameters():
                parameter.data -= 0.01 * parameter.grad

    with pytest.raises(SettingsError, match=f"{next(iter(settings))}.* acts in optimizer.step"):
        trainer(0, training_operator_cls=ByHand, **settings).train()


def test_only_the_forward_pass_of_an_own_step_runs_in_autocast(trainer):
    class Noting(draws.Closure):
        def setup(self, config):
            self.seen = {}
            self.model.register_forward_pre_hook(lambda *_: self.note("forward"))
            self.model[0].weight.register_hook(lambda _: self.note("backward"))
            self.optimizer.register_step_post_hook(lambda *_: self.note("update"))

        def note(self, phase):
            self.seen[phase] = torch.is_autocast_enabled("cpu")

    run = trainer(0, training_operator_cls=Noting, precision="bf16")
    run.train(1)
    expected = {"forward": True, "backward": False, "update": False}
    assert run.apply_all_operators(lambda op: op.seen) == [expected]


def reading(arrange):
    class Reading(draws.OwnStep):
        def train_epoch(self, iterator, info):
            for batch in arrange(iterator):
                self.train_batch(batch, {})

    return {"training_operator_cls": Reading, **PLAIN}


def prefetching(iterator):
    held = next(iterator)
    for batch in iterator:
        yield held
        held = [tensor.clone() for tensor in batch]
    yield held


def peeking(iterator):
    first = next(iter(iterator))
    yield from iterator
    assert first


@pytest.mark.parametrize(
    "arrange",
    [
        list,
        prefetching,
        peeking,
        lambda it: (batch for pair in zip(it, it, strict=False) for batch in pair),
        lambda it: itertools.islice(itertools.cycle(it), 30),
        lambda it: itertools.chain(it, it),
    ],
)
def test_a_loop_that_reads_ahead_or_twice_is_refused(trainer, arrange):
    with pytest.raises(SettingsError, match="its iterator"):
        trainer(**reading(arrange)).train()


def test_reading_ahead_is_fine_where_it_changes_nothing_and_so_is_skipping(trainer):
    alone = trainer(0, **reading(list))
    alone.train()
    assert_close(alone, plain_training())
    pair = trainer(**reading(lambda it: itertools.islice(it, 0, None, 2)))
    pair.train()
    assert_close(pair, plain_training(list(DataLoader(points(103), 6))[::2]))


def test_validation_may_read_twice_and_ahead(trainer):
    class Twice(TrainingOperator):
        def validate(self, iterator, info):
            first = super().validate(iter(list(iterator)), info)
            return first | {"again": super().validate(iterator, info)["val_loss"]}

    result = trainer(training_operator_cls=Twice, batch_size=5).validate()
    inputs, target = toys.regression_data({})[1].tensors
    expected = pytest.approx(nn.functional.mse_loss(toys.initial()(inputs), target).item())
    assert (result["val_loss"], result["val_again"], result["val_samples"]) == (
        expected,
        expected,
        7,
    )


@pytest.mark.parametrize("fused", [False, True])
def test_a_scheduler_can_follow_the_real_updates(trainer, fused):
    class Scaled(TrainingOperator):
        def train_batch(self, batch, batch_info):
            overflow = torch.inf if self.global_step == 3 else 1
            self.scaler.scale(self.compute_loss(batch) * overflow / 1e3).backward()
            if self.global_step % 2:
                self.scaler.step(self.optimizer)
                self.scaler.update()
                self.optimizer.zero_grad()

    run = trainer(
        training_operator_cls=Scaled,
        optimizer_creator=lambda model, _: torch.optim.Adam(model.parameters(), fused=fused),
        scheduler_creator=lambda optimizer, _: lr_scheduler.StepLR(optimizer, 1, 0.5),
        scheduler_step_freq="update",
        precision="fp16",
    )
    run.train(9)
    assert run.apply_all_operators(lambda op: op.scheduler.last_epoch) == [3, 3]


@pytest.mark.parametrize(
    "loader",
    [
        lambda data, size: DataLoader(data, size, drop_last=True),
        lambda data, size: DataLoader(Stream(data), size, num_workers=2),
        lambda data, size: DataLoader(list(DataLoader(data, size)), None),
        lambda data, size: DataLoader(data, batch_sampler=torch.arange(23).split(size)),
    ],
)
def test_validation_samples_are_the_same_at_any_batch_size(trainer, loader):
    data = points(23, seed=1)
    inputs, target = data[:10]
    expected = nn.functional.mse_loss(toys.initial()(inputs), target).item()
    for count, size in ((0, 4), (2, 7), (0, 16)):
        both = points(9), loader(data, size)
        result = trainer(count, data_creator=lambda _, b=both: b, validation_samples=10).validate()
        assert (result["val_samples"], result["val_loss"]) == (10, pytest.approx(expected))


def test_metrics_that_are_not_scalars_are_averaged_too(trainer):
    def described(inputs):
        return {
            "means": inputs.mean(0),
            "by": {"first": inputs[:, 0].mean(), 2: inputs[:, 2].mean()},
        }

    class FromBatches(TrainingOperator):
        reductions = {"positive": "sum"}

        def validate_batch(self, batch, batch_info):
            return described(batch[0]) | {"positive": batch[0][0] > -99}

    class FromLoop(TrainingOperator):
        def validate(self, iterator, info):
            return described(torch.cat([inputs for inputs, _ in iterator]))

    means = toys.regression_data({})[1].tensors[0].mean(0).tolist()
    for operator in (FromLoop, FromBatches):
        result = trainer(
            training_operator_cls=operator, batch_size=5, shard_validation=True
        ).validate()
        assert result["val_means"] == pytest.approx(means, abs=1e-6)
        assert result["val_by"] == pytest.approx({"first": means[0], 2: means[2]}, abs=1e-6)
    assert result["val_positive"] == [4] * 4


def test_a_metric_with_a_row_for_each_sample_is_refused(trainer):
    class Predicting(TrainingOperator):
        def validate_batch(self, batch, batch_info):
            return {"outputs": self.model(batch[0])}

    for uneven in ({"shard_validation": True}, {"batch_size": 4}):
        with pytest.raises(SettingsError, match=r"'outputs' has the shapes.*'last'"):
            trainer(training_operator_cls=Predicting, **uneven).validate()


@pytest.mark.parametrize("kind", ["pre", "post"])
def test_the_parameter_server_refuses_step_hooks(trainer, kind):
    def hooked(model, config):
        optimizer = toys.sgd(model, config)
        getattr(optimizer, f"register_step_{kind}_hook")(lambda *_: None)
        return optimizer

    with pytest.raises(SettingsError, match=r"'ps' cannot serve .* step hook.*'ddp'"):
        trainer(optimizer_creator=hooked, strategy="ps").train()

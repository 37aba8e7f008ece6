"""The worker count changes neither what is learned nor what is reported."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests import toys
from tests.toys import BUCKETS, PLAIN, assert_close, plain_training, weights
from tune_sgd import SettingsError, TrainingOperator
from tune_sgd.data.splitting import BatchSplitter

CLASS_WEIGHTS = torch.tensor([0.1, 1.0, 5.0])


class OwnStep(TrainingOperator):
    def train_batch(self, batch, batch_info):
        loss = self.criterion(self.model(batch[0]), batch[1])
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return {"loss": loss}


class OwnLoop(TrainingOperator):
    def train_epoch(self, iterator, info):
        for inputs, target in iterator:
            self.optimizer.zero_grad()
            # Layer by layer, so that the model's own forward() never runs.
            for layer in self.model:
                inputs = layer(inputs)
            self.criterion(inputs, target).backward()
            self.optimizer.step()
        return {}


@given(st.integers(1, 50), st.integers(1, 8), st.integers(1, 2))
def test_every_sample_of_a_batch_counts_once(total, ranks, least):
    cuts = [BatchSplitter(rank, ranks, least).cut(total) for rank in range(ranks)]
    assert [index for part, samples in cuts if samples for index in part] == list(range(total))
    assert all(min(least, total) <= len(part) and part.stop <= total for part, _ in cuts)


@pytest.mark.parametrize("num_workers", [0, 1, 2])
def test_an_update_worked_out_by_hand(trainer, num_workers):
    def line(config):
        model = nn.Linear(1, 1, bias=False)
        nn.init.ones_(model.weight)
        return model

    inputs = torch.tensor([[1.0], [2.0], [3.0]])
    run = trainer(
        num_workers,
        model_creator=line,
        data_creator=lambda config: TensorDataset(inputs, 3 * inputs),
        optimizer_creator=None,
        config={"lr": 0.03},
    )
    result = run.train()
    # loss = mean((x - 3x)^2) = 56/3, and its slope is mean(2 (x - 3x) x) = -56/3.
    assert result["train_loss"] == pytest.approx(56 / 3)
    assert run.get_model().weight.item() == pytest.approx(1 + 0.03 * 56 / 3)


@pytest.mark.parametrize(
    "way", [{}, BUCKETS, {"training_operator_cls": OwnStep}, {"training_operator_cls": OwnLoop}]
)
@pytest.mark.parametrize(
    ("num_workers", "backend"), [(0, "auto"), (1, "auto"), (2, "gloo"), (3, "auto"), (4, "gloo")]
)
def test_any_worker_count_equals_plain_pytorch(trainer, num_workers, backend, way):
    run = trainer(num_workers, backend=backend, **way, **PLAIN)
    results = [run.train(), run.train()]
    assert_close(run, plain_training(epochs=2))
    assert [(r["train_samples"], r["train_batches"], r["epoch"]) for r in results] == [
        (103, 18, 1),
        (103, 18, 2),
    ]


def test_shuffled_runs_agree_in_weights_and_scores(trainer):
    runs = [trainer(num_workers, batch_size=6) for num_workers in (0, 2, 3)]
    results = [toys.scores(run.train(25) | run.validate()) for run in runs]
    for run, result in zip(runs[1:], results[1:], strict=True):
        assert_close(run, weights(runs[0]))
        assert result == pytest.approx(results[0], abs=1e-6)
    assert (weights(runs[0]) - weights(trainer(0, batch_size=6))).abs().max() > 0.01


class ByClassWeight(OwnStep):
    def loss_weight(self, batch):
        return CLASS_WEIGHTS[batch[1]].sum()


@pytest.mark.parametrize(
    "settings", [{}, {"micro_batch_size": 2}, {"training_operator_cls": ByClassWeight}]
)
def test_class_weighted_cross_entropy(trainer, settings):
    criterion = nn.CrossEntropyLoss(CLASS_WEIGHTS)
    run = trainer(
        2,
        model_creator=toys.classifier,
        data_creator=toys.class_data,
        loss_creator=lambda config: criterion,
        **PLAIN,
        **settings,
    )
    run.train()
    train, validation = toys.class_data({})
    model = plain_training(DataLoader(train, 6), model_creator=toys.classifier, criterion=criterion)
    assert_close(run, model)
    inputs, target = validation.tensors
    result = run.validate()
    assert result["val_loss"] == pytest.approx(criterion(model(inputs), target).item(), abs=1e-5)
    assert result["val_accuracy"] == pytest.approx((model(inputs).argmax(1) == target).sum() / 23)


def token_data(config):
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(5, (20, 6), generator=generator)
    lengths = torch.randint(1, 7, (20, 1), generator=generator)
    lengths[2:4] = 0  # One rank's whole share is padding.
    return TensorDataset(tokens, tokens.masked_fill(torch.arange(6) >= lengths, -100))


def token_loss(output, target):
    return nn.functional.cross_entropy(output.transpose(1, 2), target)


class ByToken(TrainingOperator):
    def compute_loss(self, batch):
        return token_loss(self.model(batch[0]), batch[1])

    def loss_weight(self, batch):
        return (batch[1] != -100).sum()


@pytest.mark.parametrize(("num_workers", "micro_batch_size"), [(3, None), (2, 1), (0, 2)])
def test_padded_tokens(trainer, num_workers, micro_batch_size):
    creators = {"model_creator": lambda config: nn.Embedding(5, 5)}
    run = trainer(
        num_workers,
        data_creator=lambda config: (token_data({}), token_data({})),
        training_operator_cls=ByToken,
        micro_batch_size=micro_batch_size,
        **creators,
        **PLAIN,
    )
    assert not run.train()["diverged"]
    model = plain_training(DataLoader(token_data({}), 6), criterion=token_loss, **creators)
    assert_close(run, model)
    tokens, target = token_data({}).tensors
    assert run.validate()["val_loss"] == pytest.approx(token_loss(model(tokens), target).item())


@pytest.mark.parametrize("model_creator", [toys.mlp, toys.batch_norm_mlp])
@pytest.mark.parametrize("count", [1, 3, 7])
def test_validation_scores_the_saved_model_on_each_sample_once(trainer, model_creator, count):
    validation = toys.points(count, seed=1)
    run = trainer(
        model_creator=model_creator,
        data_creator=lambda config: (toys.points(24), validation),
        batch_size=4,
    )
    run.train()
    inputs, target = validation.tensors
    expected = nn.functional.mse_loss(run.get_model()(inputs), target).item()
    result = run.validate()
    assert (result["val_loss"], result["val_samples"]) == (pytest.approx(expected), count)


@pytest.mark.parametrize("count", [2, 3])
def test_a_short_batch_runs_whole_through_batch_norm(trainer, count):
    data = toys.points(count)
    run = trainer(3, model_creator=toys.batch_norm_mlp, data_creator=lambda config: data, **PLAIN)
    assert run.train()["train_samples"] == count
    assert_close(run, plain_training([data.tensors], model_creator=toys.batch_norm_mlp))


def test_ranks_that_drift_apart_are_caught(trainer):
    class Drifting(TrainingOperator):
        def train_batch(self, batch, batch_info):
            self.model[0].bias.data += 0.01 * self.world_rank
            return super().train_batch(batch, batch_info)

    with pytest.raises(SettingsError, match=r"no longer have the same weights.*0\.bias"):
        trainer(training_operator_cls=Drifting).train(1)


def test_a_summed_loss_is_refused_where_it_would_be_wrong(trainer):
    summed = {"loss_creator": lambda config: nn.MSELoss(reduction="sum"), "config": {"lr": 0.001}}
    assert trainer(0, **summed).train()["train_samples"] == 103
    with pytest.raises(SettingsError, match="reduction='mean'"):
        trainer(2, **summed).train()


def partly_labelled(config):
    inputs, target = toys.points(30, classes=3).tensors
    target[[0, 1, 2, 10, 23]] = -100
    return (TensorDataset(inputs, target),) * 2


@pytest.mark.parametrize("num_workers", [0, 2])
def test_ignored_samples_count_for_nothing_or_are_refused(trainer, num_workers):
    class Logging(TrainingOperator):
        def train_batch(self, batch, batch_info):
            return super().train_batch(batch, batch_info)

    settings = {"model_creator": toys.classifier, "data_creator": partly_labelled, **PLAIN}
    settings |= {"loss_creator": nn.CrossEntropyLoss, "training_operator_cls": Logging}
    run = trainer(num_workers, **settings)
    assert not run.train()["diverged"]
    data, loss = partly_labelled({})[0], nn.functional.cross_entropy
    model = plain_training(DataLoader(data, 6), model_creator=toys.classifier, criterion=loss)
    assert_close(run, model)
    assert run.validate()["val_loss"] == pytest.approx(loss(model(data[:][0]), data[:][1]).item())
    # Plain tensors can be searched in advance, and a list cannot.
    in_a_list = settings | {"data_creator": lambda config: list(data)}
    for other in trainer(2, backend="gloo", **settings), trainer(2, **in_a_list):
        other.train()
        assert_close(other, model)
    with pytest.raises(SettingsError, match=r"-100.*loss_weight"):
        trainer(2, backend="gloo", **in_a_list).train()


def test_targets_that_an_operator_comes_to_ignore_are_noticed(trainer):
    class Masking(TrainingOperator):
        def train_batch(self, batch, batch_info):
            self.config["data"].tensors[1][20] = -100
            return super().train_batch(batch, batch_info)

    run = trainer(
        model_creator=toys.classifier,
        data_creator=lambda config: config.setdefault("data", toys.points(30, classes=3)),
        loss_creator=nn.CrossEntropyLoss,
        training_operator_cls=Masking,
        **PLAIN,
    )
    with pytest.raises(SettingsError, match=r"-100.*loss_weight"):
        run.train()


def test_micro_batches_of_ragged_lists_and_through_batch_norm(trainer):
    class Ragged(TrainingOperator):
        def compute_loss(self, batch):
            return super().compute_loss([torch.stack([rows[0] for rows in batch[0]]), batch[1]])

    def collate(samples):
        inputs, targets = zip(*samples, strict=True)
        return [x.expand(7 + int(x[0] > 0) * 9, 4) for x in inputs], torch.stack(targets)

    options = {"dataloader_config": {"collate_fn": collate, "shuffle": False}, "batch_size": 6}
    run = trainer(0, training_operator_cls=Ragged, micro_batch_size=4, **options)
    run.train()
    assert_close(run, plain_training())
    odd = trainer(0, model_creator=toys.batch_norm_mlp, micro_batch_size=2, batch_size=5)
    assert odd.train()["train_samples"] == 103

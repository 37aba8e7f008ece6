"""`evaluate`, `predict` and `inference_model`, against the plain model."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests import toys
from tests.faults import Faulty, fired, with_faults
from tune_sgd import SettingsError, TrainingOperator, load_model
from tune_sgd.runners.operator import prediction

DATA = toys.points(25, seed=3, classes=3)
INPUTS, TARGETS = DATA.tensors
CLASSES = {"data_creator": toys.class_data, "loss_creator": nn.CrossEntropyLoss, "batch_size": 6}


def model(config):
    return toys.classifier({"dropout": 0.3}).insert(1, nn.BatchNorm1d(8))


def trained(trainer, workers, **settings):
    made = trainer(workers, **{"model_creator": model, **CLASSES, **settings})
    made.train(3)
    return made


@pytest.mark.parametrize("workers", [0, 2, 3])
def test_outputs_come_in_the_datas_order_with_no_padding(trainer, monkeypatch, workers):
    monkeypatch.setattr(prediction, "CHUNK_BYTES", 100)
    made = trained(trainer, workers)
    expected = made.get_model()(INPUTS).detach()
    forms = [
        *(INPUTS, DATA, TensorDataset(INPUTS), list(DATA), toys.Stream(DATA)),
        *(DataLoader(DATA, size, shuffle=True, drop_last=True) for size in (1, 2, 7)),
        DataLoader(toys.Stream(DATA), 2, num_workers=2),
    ]
    for data in forms:
        torch.testing.assert_close(made.predict(data), expected)


def test_a_call_returns_a_bounded_chunk_and_a_kill_between_two_loses_nothing(
    trainer, tmp_path, monkeypatch
):
    class Dying(Faulty):
        def predict_batch(self, batch):
            if torch.equal(batch[0][0], INPUTS[15]):
                self.fault("predict")
            return super().predict_batch(batch)

    monkeypatch.setattr(prediction, "CHUNK_BYTES", 100)
    sizes, in_order = [], prediction.in_order
    monkeypatch.setattr(prediction, "in_order", lambda r: sizes.append(len(r[0][0])) or in_order(r))
    faults = with_faults(tmp_path, ("predict", 3, 1, "kill")) | {"training_operator_cls": Dying}
    made = trained(trainer, 2, max_retries=1, **faults)
    torch.testing.assert_close(made.predict(DATA), made.get_model()(INPUTS).detach())
    assert (fired(tmp_path), sizes) == (1, [2, 2, 1])


@pytest.mark.parametrize("extras", [(), (INPUTS > 0,)])
def test_an_optional_input_is_not_taken_for_the_target_or_the_reverse(trainer, extras):
    class Masked(nn.Linear):
        def forward(self, inputs, mask=None):
            return super().forward(inputs if mask is None else inputs * mask)

    data = TensorDataset(INPUTS, *extras, TARGETS)
    settings = {"model_creator": lambda c: Masked(INPUTS.shape[1], 3)}
    made, other = (trained(trainer, n, data_creator=lambda c: data, **settings) for n in (2, 0))
    expected = made.get_model()(INPUTS, *extras).detach()
    for form in (TensorDataset(INPUTS, *extras), data):
        torch.testing.assert_close(made.predict(form), expected)
    assert made.train()["train_loss"] == pytest.approx(other.train()["train_loss"])


def test_a_hooks_structure_is_kept_over_micro_batches(trainer):
    class Labelling(TrainingOperator):
        def predict_batch(self, batch):
            assert len(batch[0]) <= 2
            texts = [f"class {target}" for target in batch[1].tolist()]
            return {"texts": texts, "pair": (batch[0], batch[1].numpy())}

    made = trained(
        trainer,
        2,
        model_creator=toys.classifier,
        micro_batch_size=2,
        training_operator_cls=Labelling,
    )
    outputs = made.predict(DATA)
    assert outputs["texts"] == [f"class {target}" for target in TARGETS.tolist()]
    assert torch.equal(outputs["pair"][0], INPUTS)
    assert outputs["pair"][1].tolist() == TARGETS.tolist()


def test_outputs_that_cannot_be_joined_and_data_that_is_none_are_refused(trainer):
    class Odd(TrainingOperator):
        def predict_batch(self, batch):
            return batch[0].mean() if len(batch) > 1 else batch[0][:, : len(batch[0])]

    made = trained(trainer, 2, training_operator_cls=Odd)
    for data, message in [
        (DATA, r"Tensor of shape \(\) for 3 samples"),
        (INPUTS, "a list with an item for each sample"),
        ((INPUTS, TARGETS), "is a tuple.*TensorDataset"),
        (TensorDataset(INPUTS[:0]), "is empty"),
    ]:
        with pytest.raises(SettingsError, match=message):
            made.predict(data)
    assert made.train(1)["global_step"] == 4


@pytest.mark.parametrize("workers", [0, 3])
def test_evaluate_scores_every_sample_and_changes_nothing(trainer, workers):
    def plateau(optimizer, config):
        return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)

    settings = {"scheduler_creator": plateau, "validation_samples": 2}
    made, other = (trained(trainer, workers, **settings) for _ in range(2))
    output = made.get_model()(INPUTS)
    for data in (DATA, DataLoader(DATA, 4, drop_last=True), toys.Stream(DATA)):
        result = made.evaluate(data)
        assert result["test_loss"] == pytest.approx(
            nn.functional.cross_entropy(output, TARGETS).item()
        )
        assert result["test_accuracy"] == (output.argmax(1) == TARGETS).sum().item() / 25
        assert result["test_samples"] == 25
    made.predict(DATA)
    assert toys.scores(made.train(2)) == toys.scores(other.train(2))
    assert torch.equal(toys.weights(made), toys.weights(other))


class Averaging(TrainingOperator):
    def setup(self, config):
        self.average = copy.deepcopy(self.model)

    def train_batch(self, batch, batch_info):
        metrics = super().train_batch(batch, batch_info)
        for mean, weight in zip(self.average.parameters(), self.model.parameters(), strict=True):
            mean.data.lerp_(weight, 0.1)
        return metrics

    def inference_model(self):
        return self.average


def test_the_inference_model_is_what_comes_out_and_the_trained_one_goes_on(trainer, tmp_path):
    made = trained(trainer, 2, training_operator_cls=Averaging)
    average, weights = (
        made.apply_all_operators(lambda op: toys.flat(op.average))[0],
        toys.weights(made),
    )
    path = made.save(tmp_path / "saved.pt")
    assert not torch.equal(average, weights)
    for loaded in (made.get_model(), load_model(path, model)):
        assert torch.equal(toys.flat(loaded), average)
        torch.testing.assert_close(made.predict(INPUTS), loaded(INPUTS).detach())
    made.train(1)
    made.restore(path)
    assert torch.equal(toys.weights(made), weights)


def test_an_operators_own_attribute_of_that_name_is_left_alone(trainer):
    class Older(TrainingOperator):
        def setup(self, config):
            self.inference_model = "mine"

    made = trained(trainer, 0, training_operator_cls=Older)
    assert torch.equal(toys.flat(made.get_model()), toys.weights(made))

"""A loss that is no mean over samples is weighted rightly, or refused with the fix."""

import functools

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset, default_collate

from tests import draws, toys
from tests.toys import PLAIN, assert_close, weights
from tune_sgd import SettingsError, TrainingOperator

CLASSES = {"model_creator": toys.classifier, "data_creator": toys.class_data, **PLAIN}
WEIGHTS = torch.tensor([0.2, 1.0, 3.0])


def transformer(name):
    import transformers

    small = {"vocab_size": 11, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    if name == "T5ForConditionalGeneration":
        sizes = {"d_ff": 8, "d_kv": 8, "dropout_rate": 0, "decoder_start_token_id": 0}
        config = transformers.T5Config(vocab_size=11, d_model=8, num_layers=1, num_heads=1, **sizes)
    elif name == "LlamaForCausalLM":
        config = transformers.LlamaConfig(**small, intermediate_size=8)
    else:
        rates = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        config = transformers.BertConfig(**small, intermediate_size=8, **rates)
    return getattr(transformers, name)(config)


def padded_rows():
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(1, 11, (12, 7), generator=generator)
    lengths = torch.randint(2, 8, (12, 1), generator=generator)
    labels = tokens.masked_fill(torch.arange(7) >= lengths, -100)
    return [{"input_ids": row, "labels": own} for row, own in zip(tokens, labels, strict=True)]


def test_padded_transformers_need_no_operator(trainer):
    pytest.importorskip("transformers")
    from tests.quick_trainer import begin

    run, rows = trainer(), padded_rows()
    for name in ("LlamaForCausalLM", "BertForMaskedLM", "T5ForConditionalGeneration"):
        settings = toys.REGRESSION | PLAIN | {"micro_batch_size": 2, "num_workers": 2}
        settings |= {
            "model_creator": lambda _, n=name: transformer(n),
            "data_creator": lambda _: (rows, rows),
        }
        begin(run, **settings).train()
        model = toys.initial(settings["model_creator"])
        optimizer = toys.sgd(model, {})
        for batch in (rows[:6], rows[6:]):
            optimizer.zero_grad()
            model(**default_collate(batch)).loss.backward()
            optimizer.step()
        assert_close(run, model)
        expected = model.eval()(**default_collate(rows)).loss.item()
        assert run.validate()["val_loss"] == pytest.approx(expected, abs=1e-5)


class Renamed(nn.CrossEntropyLoss):
    pass


def one_hot(target):
    return functional.one_hot(target, 3).float()


def each_sample(scores, target):
    return functional.cross_entropy(scores, target, reduction="none")


RIGHT = {
    "subclass": Renamed(WEIGHTS),
    "partial": functools.partial(functional.cross_entropy, weight=WEIGHTS),
    "sum over length": lambda s, t: (s - one_hot(t)).square().sum() / len(t),
    "sum times a reciprocal": lambda s, t: each_sample(s, t).sum() * (1 / len(t)),
    "sum over values": lambda s, t: (s - one_hot(t)).square().sum() / s.numel(),
    "sum over length, scaled": lambda s, t: each_sample(s, t).sum() / len(t) / 5,
    "sum of quotients": lambda s, t: (each_sample(s, t) / len(t)).sum(),
    "sum of means": lambda s, t: (s - one_hot(t)).square().mean(0)[:2].sum(),
    "batch mean": lambda s, t: functional.kl_div(
        s.log_softmax(1), one_hot(t), reduction="batchmean"
    ),
    "smoothed": lambda s, t: functional.cross_entropy(s, t, label_smoothing=0.1) / 2,
    "weights in a mean": lambda s, t: (each_sample(s, t) * WEIGHTS[t]).mean(),
}


@pytest.mark.parametrize("name", RIGHT)
@pytest.mark.filterwarnings("error")
def test_a_right_loss_is_taken_and_equals_plain_pytorch(trainer, name):
    batches = list(torch.utils.data.DataLoader(toys.class_data({})[0], 7))
    expected = toys.plain_training(batches, model_creator=toys.classifier, criterion=RIGHT[name])
    settings = CLASSES | {"batch_size": 7, "loss_creator": lambda _: RIGHT[name]}
    for run in (trainer(2, **settings), trainer(0, micro_batch_size=4, **settings)):
        run.train()
        assert_close(run, expected)


def test_a_penalty_on_the_weights_is_no_sum_over_the_batch(trainer):
    class Penalised(TrainingOperator):
        def compute_loss(self, batch):
            penalty = sum(parameter.square().sum() for parameter in self.model.parameters())
            return super().compute_loss(batch) + 0.01 * penalty + self.model[0].bias.abs().mean()

    settings = CLASSES | {"loss_creator": nn.CrossEntropyLoss, "training_operator_cls": Penalised}
    alone, pair = trainer(0, **settings), trainer(2, **settings)
    alone.train(), pair.train()
    assert_close(pair, weights(alone))


def test_a_sum_whose_gradient_is_thrown_away_is_no_loss(trainer):
    class Adversarial(draws.OwnStep):
        def train_batch(self, batch, batch_info):
            inputs = batch[0].requires_grad_()
            functional.cross_entropy(self.model(inputs), batch[1], reduction="sum").backward()
            self.optimizer.zero_grad()
            return super().train_batch([inputs.detach() + 0.1 * inputs.grad, batch[1]], batch_info)

    settings = CLASSES | {"loss_creator": nn.CrossEntropyLoss, "training_operator_cls": Adversarial}
    alone, pair = trainer(0, **settings), trainer(2, **settings)
    alone.train(), pair.train()
    assert_close(pair, weights(alone))


WRONG = {
    "function": (
        lambda s, t: functional.cross_entropy(s, t, reduction="sum"),
        "sum over the batch",
    ),
    "scaled": (
        lambda s, t: functional.mse_loss(s, one_hot(t), reduction="sum") / 2,
        "sum over the batch",
    ),
    "by hand": (lambda s, t: 0.7 * (s - one_hot(t)).square().sum(), "sum over the batch"),
    "one term": (
        lambda s, t: s.square().mean() + functional.nll_loss(s, t, reduction="sum"),
        "sum over the batch",
    ),
    "class weights": (lambda s, t: functional.cross_entropy(s, t, WEIGHTS), "loss_weight"),
    "mask": (lambda s, t: (each_sample(s, t) * WEIGHTS[t]).sum() / WEIGHTS[t].sum(), "loss_weight"),
}


class OwnEverything(draws.OwnStep, draws.OwnLoss):
    pass


@pytest.mark.parametrize("name", WRONG)
@pytest.mark.parametrize("operator", [TrainingOperator, OwnEverything])
def test_a_loss_that_would_change_with_the_worker_count_is_refused(trainer, name, operator):
    criterion, message = WRONG[name]
    settings = CLASSES | {"loss_creator": lambda _: criterion, "config": {"lr": 1e-3}}
    assert trainer(0, training_operator_cls=operator, **settings).train()["epoch"] == 1
    with pytest.raises(SettingsError, match=message):
        trainer(2, training_operator_cls=operator, **settings).train()


def halved_evenly(criterion):
    """Equal parts have equal divisors, whether or not those follow the batch's length."""
    data = DataLoader(toys.points(12, classes=3), 6)
    return CLASSES | {"data_creator": lambda _: data, "loss_creator": lambda _: criterion}


OVER_A_CONSTANT = {
    "function": lambda s, t, n: functional.cross_entropy(s, t, reduction="sum") / n,
    "reciprocal": lambda s, t, n: each_sample(s, t).sum() * (1 / n),
    "two terms": lambda s, t, n: (each_sample(s, t).sum() + s.square().sum()) / n,
}


@pytest.mark.parametrize("name", OVER_A_CONSTANT)
@pytest.mark.parametrize("constant", [6, 16])
def test_a_sum_over_a_constant_is_refused(trainer, name, constant):
    settings = halved_evenly(functools.partial(OVER_A_CONSTANT[name], n=constant))
    workers = {"num_workers": 2} if constant == 6 else {"num_workers": 0, "micro_batch_size": 3}
    with pytest.raises(SettingsError, match=r"a sum over the batch.*batch's length"):
        trainer(**workers, **settings).train()


@pytest.mark.parametrize("name", RIGHT)
@pytest.mark.filterwarnings("error")
def test_a_right_loss_gets_no_warning_on_equal_parts(trainer, name):
    settings = halved_evenly(RIGHT[name])
    run = trainer(0, micro_batch_size=3, **settings)
    run.train()
    batches = settings["data_creator"]({})
    assert_close(
        run, toys.plain_training(batches, model_creator=toys.classifier, criterion=RIGHT[name])
    )


def test_a_part_whose_targets_are_all_ignored_asks_for_loss_weight_and_does_not_diverge(trainer):
    data = TensorDataset(torch.randn(4, 4), torch.tensor([0, 1, 2, 2]))
    settings = CLASSES | {
        "data_creator": lambda _: DataLoader(data, 4),
        "loss_creator": lambda _: lambda s, t: functional.cross_entropy(s, t, ignore_index=2),
        "batch_size": 4,
    }
    with pytest.raises(SettingsError, match="loss_weight"):
        trainer(0, **settings, micro_batch_size=2).train()


def test_terms_that_no_one_weight_can_serve_are_refused(trainer):
    def mixed(scores, target):
        return functional.cross_entropy(scores, target, WEIGHTS) + scores.square().mean()

    run = trainer(0, **CLASSES, loss_creator=lambda _: mixed, micro_batch_size=4)
    with pytest.raises(SettingsError, match="micro-batches, the gradient differs"):
        run.train()


def test_a_loss_with_parameters_that_nothing_trains_gets_a_warning(trainer):
    from tests.parts import Temperature

    with pytest.warns(UserWarning, match="parameter log is in no optimizer"):
        trainer(0, **CLASSES, loss_creator=Temperature)

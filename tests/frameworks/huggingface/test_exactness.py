"""Any worker count learns and reports what the plain Trainer does in one process."""

import functools

import pytest
import torch
import transformers as tf
from torch.nn import functional as F

from tests import toys
from tests.frameworks.huggingface import recipes

pytestmark = pytest.mark.frameworks


def assert_as_plain(trials, workers=2, settings=None, **recipe):
    model, expected = recipes.plain(**recipe)
    rows = trials.start(recipes.spec(workers=workers, settings=settings, **recipe)).rows()
    toys.assert_close(trials.weights(), model, 3e-5)
    assert [row["done"] for row in rows] == [False] * (len(expected) - 1) + [True]
    for row, wanted in zip(rows, expected, strict=True):
        assert {key: row[key] for key in wanted} == pytest.approx(wanted, abs=3e-5, nan_ok=True)
    return rows


@pytest.mark.parametrize("workers", [0, 1, 2, 3])
def test_a_classifier_that_ignores_the_count_of_items(trials, workers):
    """On two ranks, transformers itself doubles its loss."""
    rows = assert_as_plain(trials, workers)
    seen = [(row["global_step"], row["train_samples"], row["eval_rows"]) for row in rows]
    assert seen == [(4, 37, 25), (8, 37, 25), (12, 37, 25)]
    assert rows[0]["backend"] == "shm" or workers < 2


@pytest.mark.parametrize("model", ["bert", "gpt2", "lora", "t5"])
def test_padded_text_with_accumulation(trials, model):
    assert_as_plain(
        trials, 3, model=model, args={"gradient_accumulation_steps": 3, "warmup_steps": 0}
    )


def test_a_masked_model_where_a_rank_has_no_target(trials):
    def creator(config):
        data = [each for each in recipes.texts(60, 0) if (each["input_ids"] % 4 == 1).any()][:24]
        data[:6] = [{"input_ids": torch.tensor([2, 3, 4])}] * 6
        return recipes.build_trainer(config, train_dataset=data, eval_dataset=data)

    args = {"train_sampling_strategy": "sequential"}
    assert_as_plain(trials, creator=creator, model="masked", args=args)


def test_label_smoothing_on_gloo(trials):
    settings, args = {"backend": "gloo"}, {"label_smoothing_factor": 0.1}
    assert_as_plain(trials, settings=settings, model="gpt2", args=args)


class Weighted(tf.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        loss = torch.nn.CrossEntropyLoss(torch.tensor([1.0, 5.0, 0.2]))(outputs.logits, labels)
        return (loss, outputs) if return_outputs else loss


def test_a_subclass_with_class_weights(trials):
    assert_as_plain(trials, creator=functools.partial(recipes.build_trainer, kind=Weighted))


def test_a_loss_function_that_divides_by_the_count_of_items(trials):
    def loss(outputs, labels, num_items_in_batch):
        return F.cross_entropy(outputs.logits, labels, reduction="sum") / num_items_in_batch

    creator = functools.partial(recipes.build_trainer, compute_loss_func=loss)
    assert_as_plain(trials, creator=creator, args={"gradient_accumulation_steps": 2})


def test_generating_in_a_seq2seq_trainer(trials):
    def metrics(prediction):
        return {"tokens": prediction.predictions.clip(0).sum(), "rows": len(prediction.label_ids)}

    creator = functools.partial(
        recipes.build_trainer, kind=tf.Seq2SeqTrainer, compute_metrics=metrics
    )
    args = {"predict_with_generate": True, "generation_max_length": 4, "num_train_epochs": 1}
    assert_as_plain(trials, creator=creator, model="t5", args=args)


def test_metrics_that_are_computed_batch_by_batch(trials):
    def creator(config):
        counts = []

        def metrics(prediction, compute_result):
            counts.append(len(prediction.label_ids))
            return {"rows": sum(counts)} if compute_result else {}

        return recipes.build_trainer(config, compute_metrics=metrics)

    assert_as_plain(trials, creator=creator, args={"batch_eval_metrics": True})


def test_a_stream_counted_in_steps(trials):
    creator = functools.partial(recipes.build_trainer, train_dataset=toys.Stream(recipes.TRAIN))
    assert_as_plain(trials, creator=creator, args={"max_steps": 7, "eval_strategy": "steps"})


def test_several_evaluation_sets_make_one_result(trials):
    sets = {"a": recipes.VALIDATION, "b": recipes.TRAIN}
    creator = functools.partial(recipes.build_trainer, eval_dataset=sets)
    rows = trials.start(recipes.spec(creator, args={"eval_on_start": True})).rows()
    assert [(row["epoch"], row["eval_a_rows"], row["eval_b_rows"]) for row in rows] == [
        (epoch, 25, 37) for epoch in (1, 2, 3)
    ]


def test_with_no_evaluation_each_epoch_is_a_result_with_its_loss(trials):
    _, expected = recipes.plain(args={"logging_strategy": "epoch"})
    rows = trials.start(recipes.spec(args={"eval_strategy": "no", "logging_steps": 500})).rows()
    for key in ("loss", "train_loss"):
        assert [row[key] for row in rows] == pytest.approx(
            [row["loss"] for row in expected], abs=1e-5
        )


def test_the_best_model_is_loaded_at_the_end(trials, tmp_path):
    args = {
        "load_best_model_at_end": True,
        "save_strategy": "epoch",
        "metric_for_best_model": "loss",
    }
    args |= {"greater_is_better": True}
    model, expected = recipes.plain(model="gpt2", args=args, folder=str(tmp_path / "plain"))
    assert expected[0]["eval_loss"] > expected[-1]["eval_loss"]
    spec = recipes.spec(model="gpt2", args=args, folder=str(tmp_path / "trial"))
    trials.start(spec).rows(2)
    trials.start(spec, trials.save()).rows()
    toys.assert_close(trials.weights(), model)
    assert not list((tmp_path / "trial").iterdir())

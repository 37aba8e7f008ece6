"""Trainers as people write them give the plain Trainer's numbers under the default settings."""

import functools

import pytest
import torch
import torchmetrics
import transformers as tf

from tests import toys
from tests.frameworks.huggingface import recipes
from tests.frameworks.huggingface.test_exactness import Weighted, assert_as_plain
from tests.frameworks.scored import scored_models
from tests.trials import assert_resumed_equals_unbroken
from tune_sgd import SettingsError

pytestmark = pytest.mark.frameworks


class Collecting(tf.Trainer):
    def prediction_step(self, model, inputs, *args, **kwargs):
        loss, scores, labels = super().prediction_step(model, inputs, *args, **kwargs)
        self.scores.append(scores)
        return loss, scores, labels

    def evaluate(self, *args, **kwargs):
        self.scores = []
        metrics = super().evaluate(*args, **kwargs)
        scores = torch.cat(self.scores)
        self.state.log_history.pop()
        own = {"eval_median": scores.median().item()}
        own["eval_joined"] = len(self.accelerator.gather(scores))
        self.log(metrics | own)
        return metrics


class Looping(tf.Trainer):
    def evaluate(self, *args, **kwargs):
        with torch.no_grad():
            scores = torch.cat([self.model(**each).logits for each in self.get_eval_dataloader()])
        total = self.accelerator.reduce(scores.sum(), "sum") / self.accelerator.num_processes
        self.log({"eval_median": scores.median().item(), "eval_total": total.item()})
        return super().evaluate(*args, **kwargs)


@pytest.mark.parametrize("kind", [Collecting, Looping])
def test_evaluation_code_of_ones_own_sees_the_whole_set(trials, kind):
    creator = functools.partial(recipes.build_trainer, kind=kind)
    assert "eval_median" in assert_as_plain(trials, creator=creator)[0]


def test_a_torchmetrics_object_in_compute_metrics(trials):
    def metrics(prediction):
        count = torchmetrics.SumMetric()
        count.update(len(prediction.label_ids))
        return {"rows": count.compute().item()}

    creator = functools.partial(recipes.build_trainer, compute_metrics=metrics)
    assert trials.start(recipes.spec(creator)).rows(1)[0]["eval_rows"] == 25


class Reducing(tf.Trainer):
    rows = 24

    def evaluate(self, *args, **kwargs):
        feed = self.get_eval_dataloader(recipes.VALIDATION[: self.rows])
        count = torch.tensor(sum(len(each["labels"]) for each in feed))
        torch.distributed.all_reduce(count)
        self.log({"eval_count": count.item()})
        return super().evaluate(*args, **kwargs)


class Repeating(Reducing):
    rows = 25


def test_shard_validation_splits_ones_own_code(trials):
    creator = functools.partial(recipes.build_trainer, kind=Weighted)
    assert_as_plain(trials, settings={"shard_validation": True}, creator=creator)


def test_a_sum_through_torch_distributed_gets_a_split_evaluation(trials):
    creator = functools.partial(recipes.build_trainer, kind=Reducing)
    assert [row["eval_count"] for row in trials.start(recipes.spec(creator)).rows()] == [24] * 3


def summing(prediction):
    torch.distributed.all_reduce(torch.ones(1))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [({"kind": Repeating}, "a repeated one"), ({"compute_metrics": summing}, "all predictions")],
)
def test_a_sum_that_would_count_samples_twice_is_refused(trials, keywords, message):
    with pytest.raises(SettingsError, match=f"all_reduce.*{message}"):
        trials.start(recipes.spec(functools.partial(recipes.build_trainer, **keywords))).rows(1)


def test_batch_norm_on_few_samples_a_worker(trials):
    def creator(config):
        trainer = recipes.build_trainer(config, train_dataset=recipes.TRAIN[:33])
        trainer.model.dropout = torch.nn.BatchNorm1d(8)
        return trainer

    assert_as_plain(trials, creator=creator)


def test_a_schedule_free_optimizer(trials, tmp_path):
    pytest.importorskip("schedulefree")
    args = {"optim": "schedule_free_sgd", "lr_scheduler_type": "constant"}
    spec = recipes.spec(workers=0, args=args)
    assert_resumed_equals_unbroken(trials, spec)
    batch = recipes.Collate({})(recipes.VALIDATION)
    for row, model in scored_models(trials, spec, recipes.build_model, tmp_path):
        assert model(**batch).loss.item() == pytest.approx(row["eval_loss"], abs=1e-5)


class Logging(tf.Trainer):
    hits = ()

    def compute_loss(self, model, inputs, return_outputs=False, **_):
        outputs = model(**inputs)
        if model.training:
            self.hits += tuple((outputs.logits.argmax(1) == inputs["labels"]).tolist())
            self.log({"batch_score": outputs.logits.mean().item()})
        return (outputs.loss, outputs) if return_outputs else outputs.loss

    def log(self, logs, *args, **kwargs):
        if "loss" in logs:
            logs["train_accuracy"] = sum(self.hits) / len(self.hits)
            self.hits = ()
        super().log(logs, *args, **kwargs)


def test_a_subclass_that_logs_its_training_accuracy(trials):
    # The last batch has 3 samples, so the ranks' parts differ in size.
    data = recipes.TRAIN + recipes.VALIDATION[:2]
    creator = functools.partial(recipes.build_trainer, kind=Logging, train_dataset=data)
    assert "train_accuracy" in assert_as_plain(trials, creator=creator)[0]
    assert_resumed_equals_unbroken(trials, recipes.spec(creator))


def adalora(config):
    import peft

    class Allocate(tf.TrainerCallback):
        def on_optimizer_step(self, args, state, control, model, **_):
            model.base_model.update_and_allocate(state.global_step)

    plain = recipes.build_trainer(config)
    steps = {"tinit": 1, "tfinal": 6, "deltaT": 1, "total_step": 12}
    ranks = peft.AdaLoraConfig(init_r=4, target_r=2, target_modules=["query", "value"], **steps)
    model = peft.get_peft_model(plain.model, ranks)
    data = {"train_dataset": recipes.TRAIN, "eval_dataset": recipes.VALIDATION}
    return tf.Trainer(model, plain.args, plain.data_collator, callbacks=[Allocate()], **data)


def test_adalora_keeps_its_scores_and_the_ranks_that_it_chose(trials):
    args = {"label_names": ["labels"], "remove_unused_columns": False}
    model, _ = recipes.plain(adalora, args=args)
    assert_resumed_equals_unbroken(trials, recipes.spec(adalora, workers=0, args=args))
    toys.assert_close(trials.weights(), model, 1e-4)


class Shrinking(tf.TrainerCallback):
    def on_evaluate(self, args, state, control, model, **_):
        model.classifier.weight.data *= 0.5


@pytest.mark.parametrize("callbacks", [[], [Shrinking()]], ids=["best at the end", "callback"])
def test_each_checkpoint_gives_the_weights_that_were_scored(trials, callbacks, tmp_path):
    args = {"load_best_model_at_end": True, "save_strategy": "epoch", "num_train_epochs": 2}
    args |= {"metric_for_best_model": "step"}

    def creator(config):
        def metrics(prediction):
            return {"step": -trainer.state.global_step}

        trainer = recipes.build_trainer(config, callbacks=callbacks, compute_metrics=metrics)
        return trainer

    batch = recipes.Collate({})(recipes.VALIDATION)
    spec = recipes.spec(creator, workers=0, args=args)
    for row, model in scored_models(trials, spec, recipes.build_model, tmp_path):
        for each in (model, tf.BertForSequenceClassification.from_pretrained(tmp_path)):
            assert each(**batch).loss.item() == pytest.approx(row["eval_loss"], abs=1e-5)


def test_lazy_layers_are_refused(trials):
    def lazy(config):
        trainer = recipes.build_trainer(config)
        trainer.model.classifier = torch.nn.LazyLinear(3)
        return trainer

    with pytest.raises(SettingsError, match="lazy layers"):
        trials.start(recipes.spec(lazy, workers=0)).rows(1)

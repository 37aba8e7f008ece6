"""A transformers trial that is paused, mutated, reused or diverged."""

import functools
import math
import os
import random

import pytest
import torch
import transformers as tf

from tests import toys
from tests.frameworks.huggingface import recipes
from tests.trials import assert_resumed_equals_unbroken
from tune_sgd import CheckpointError

pytestmark = pytest.mark.frameworks


class Tally(tf.TrainerCallback):
    """It is no ExportableState."""

    def __init__(self):
        self.epochs = self.steps = 0

    def on_epoch_begin(self, args, state, control, **_):
        self.epochs += 1

    def on_step_end(self, args, state, control, **_):
        self.steps += 1


def with_tally(config):
    def metrics(prediction):
        return {"epochs": tally.epochs, "steps": tally.steps}

    tally = Tally()
    return recipes.build_trainer(config, callbacks=[tally], compute_metrics=metrics)


@pytest.mark.parametrize(
    "args",
    [
        {"optim": "adamw_torch", "learning_rate": 0.01, "eval_on_start": True},
        {"eval_strategy": "steps", "eval_steps": 2, "gradient_accumulation_steps": 3},
        {"eval_strategy": "steps", "eval_steps": 4, "max_steps": 15},
    ],
    ids=["epochs", "inside epochs", "steps"],
)
def test_with_dropout_shuffling_and_subprocesses(trials, args):
    args = {"dataloader_num_workers": 1, **args}
    spec = recipes.spec(with_tally, model="gpt2", random=True, batch_size=6, args=args)
    last = assert_resumed_equals_unbroken(trials, spec)[-1]
    assert (last["eval_epochs"], last["eval_steps"]) == (3, last["global_step"])


def test_inside_a_stream_with_adapters(trials):
    creator = functools.partial(recipes.build_trainer, train_dataset=toys.Stream(recipes.TRAIN))
    args = {"max_steps": 9, "eval_strategy": "steps", "eval_steps": 2}
    assert_resumed_equals_unbroken(trials, recipes.spec(creator, model="lora", args=args))


def stopping(config):
    return recipes.build_trainer(config, callbacks=[tf.EarlyStoppingCallback(4, 10.0)])


def test_early_stopping_and_a_plateau_keep_their_state(trials):
    args = {"num_train_epochs": 30, "metric_for_best_model": "loss", "warmup_steps": 0}
    args["lr_scheduler_type"] = "reduce_lr_on_plateau"
    args["lr_scheduler_kwargs"] = {"patience": 1, "threshold": 0.9}
    model, expected = recipes.plain(stopping, args=args)
    rows = assert_resumed_equals_unbroken(trials, spec := recipes.spec(stopping, args=args))
    assert len(rows) == len(expected) == 5
    assert rows[-1]["lr"] < rows[0]["lr"]
    toys.assert_close(trials.weights(), model, 1e-4)
    (last,) = trials.start(spec, trials.save()).rows()
    assert (last["global_step"], last["eval_loss"]) == (20, rows[-1]["eval_loss"])


class Mutate(tf.TrainerCallback):
    def on_epoch_begin(self, args, state, control, optimizer, lr_scheduler, **_):
        if state.global_step == 4:
            lr_scheduler.base_lrs = [0.02, 0.02]
            optimizer.param_groups[0].update(lr=0.02 * 4 / 6, weight_decay=0.5)
            optimizer.param_groups[1].update(lr=0.02 * 4 / 6)


def test_a_mutated_rate_and_decay_take_effect_at_once_under_a_warm_up(trials):
    args = {"optim": "adamw_torch", "learning_rate": 0.005, "adam_epsilon": 1e-3}
    creator = functools.partial(recipes.build_trainer, callbacks=[Mutate()])
    model, _ = recipes.plain(creator, args=args)
    trials.start(recipes.spec(args=args)).rows(1)
    mutated = recipes.spec(args=args | {"learning_rate": 0.02, "weight_decay": 0.5})
    rows = trials.start(mutated, trials.save()).rows()
    assert (rows[0]["lr"], rows[0]["weight_decay"]) == (pytest.approx(0.02 * 5 / 6), 0.5)
    toys.assert_close(trials.weights(), model)


@pytest.mark.parametrize(("size", "steps"), [(4, 3 + 5 + 2 * 10), (20, 3 + 1 + 2 * 2)])
def test_a_new_batch_size_skips_no_sample_and_the_schedule_still_ends(trials, size, steps):
    args = {"eval_strategy": "steps", "eval_steps": 3, "warmup_steps": 0}
    rows = trials.start(recipes.spec(batch_size=6, args=args)).rows(1)
    rows += trials.start(recipes.spec(batch_size=size, args=args), trials.save()).rows()
    assert sum(row["train_samples"] for row in rows) == 3 * 37
    assert (rows[-1]["global_step"], rows[-1]["epoch"]) == (steps, 3)
    assert rows[-1]["lr"] == pytest.approx(0.3 / steps)


def test_no_seed_singleton_or_precision_is_left_for_the_next_trial(trials):
    def process():
        names = [name for name in os.environ if name.startswith(("CUBLAS", "CUDA_LAUNCH", "HCCL"))]
        return names, torch.are_deterministic_algorithms_enabled()

    def weights(**args):
        trials.start(recipes.spec(random=True, args=args)).rows(1)
        return trials.weights()

    cold, before = weights(), trials.on_ranks(process)
    assert not torch.equal(weights(bf16=True), cold)
    assert not torch.equal(weights(seed=1, full_determinism=True), cold)
    assert torch.equal(weights(), cold)
    assert trials.on_ranks(process) == before


def test_divergence_is_seen_despite_the_nan_filter(trials):
    rows = trials.start(recipes.spec(args={"learning_rate": 1e38, "max_grad_norm": 0})).rows()
    seen = [(row["diverged"], row["eval_loss"], row["loss"], row["global_step"]) for row in rows]
    assert seen == [(True, 1e30, 1e30, step) for step in (4, 8, 12)]


def test_one_evaluation_batch_that_is_not_finite_is_not_passed_over(trials):
    class Spoilt(tf.Trainer):
        def prediction_step(self, model, inputs, *args, **kwargs):
            loss, *rest = super().prediction_step(model, inputs, *args, **kwargs)
            return loss * (torch.nan if len(inputs["labels"]) == 1 else 1), *rest

    creator = functools.partial(recipes.build_trainer, kind=Spoilt)
    (row,) = trials.start(recipes.spec(creator)).rows(1)
    assert math.isnan(row["eval_loss"])
    assert not row["diverged"]


def test_a_split_with_no_seed_is_refused(trials):
    def creator(config):
        rows = random.Random().sample(recipes.TRAIN, 24)
        return recipes.build_trainer(config, train_dataset=rows)

    spec = recipes.spec(creator, workers=0)
    trials.start(spec).rows(1)
    with pytest.raises(CheckpointError, match="data has changed"):
        trials.start(spec, trials.save())

"""What cannot work in a transformers trial is refused by name."""

import pickle
import tempfile

import pytest
import transformers as tf

from tests.frameworks.huggingface import recipes
from tune_sgd import SettingsError

pytestmark = pytest.mark.frameworks


def trained(config):
    args = tf.TrainingArguments(tempfile.gettempdir(), max_steps=1, save_strategy="no")
    rows = [{"input_ids": [1, 2], "labels": 0}] * 2
    trainer = tf.Trainer(recipes.build_model(config), args, train_dataset=rows)
    trainer.train()
    return trainer


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"args": {"deepspeed": "zero.json"}}, "deepspeed='zero.json' cannot"),
        ({"args": {"fsdp": True}}, "fsdp=True cannot"),
        ({"args": {"auto_find_batch_size": True}}, "auto_find_batch_size=True cannot"),
        ({"args": {"enable_jit_checkpoint": True}}, "enable_jit_checkpoint=True cannot"),
        ({"args": {"optim": "adalomo"}}, "optim='adalomo' cannot"),
        ({"settings": {"min_workers": 1}}, "min_workers=1.*split_batches"),
        ({"settings": {"max_workers": 4}}, "max_workers=4.*split_batches"),
        ({"creator": trained}, "train it twice"),
        ({"creator": recipes.build_model}, "returned a BertForSequenceClassification"),
    ],
)
def test_refusals(trials, recipe, message):
    with pytest.raises(SettingsError, match=message):
        trials.start(recipes.spec(**recipe)).rows(1)


def test_arguments_from_the_driver_are_refused(trials, tmp_path):
    args = pickle.loads(pickle.dumps(tf.TrainingArguments(tmp_path, use_cpu=True)))

    def creator(config):
        return tf.Trainer(recipes.build_model(config), args, train_dataset=recipes.TRAIN)

    with pytest.raises(SettingsError, match="made outside trainer_creator"):
        trials.start(recipes.spec(creator)).rows(1)


def test_a_worker_count_that_changes_the_global_batch_is_warned_of(trials):
    args = {"per_device_train_batch_size": 6}
    trials.start(recipes.spec(args=args)).rows(1)
    saved = trials.save()
    with pytest.warns(UserWarning, match="global batch of 12, but 1 workers make that 6"):
        trials.start(recipes.spec(workers=0, args=args), saved)


def test_a_private_name_that_is_gone_is_named(trials, monkeypatch):
    monkeypatch.delattr("transformers.Trainer._run_epoch")
    with pytest.raises(SettingsError, match=r"no _run_epoch.*install transformers"):
        trials.start(recipes.spec(workers=0)).rows(1)


def test_a_counter_that_is_gone_once_training_begins_is_named(trials, monkeypatch):
    begin = tf.trainer_callback.CallbackHandler.on_train_begin
    trainers = []

    def create(self, *args, original=tf.Trainer.__init__, **kwargs):
        original(self, *args, **kwargs)
        trainers.append(self)

    def begin_without_counter(*args):
        del trainers[-1]._total_loss_scalar
        return begin(*args)

    monkeypatch.setattr(tf.Trainer, "__init__", create)
    monkeypatch.setattr(
        tf.trainer_callback.CallbackHandler, "on_train_begin", begin_without_counter
    )
    with pytest.raises(SettingsError, match=r"no _total_loss_scalar.*install transformers"):
        trials.start(recipes.spec(workers=0)).rows(1)

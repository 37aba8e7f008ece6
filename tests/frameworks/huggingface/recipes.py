"""Tiny transformers models and their Trainers, and the plain Trainer as the oracle."""

import tempfile

import torch
import transformers as tf
from torch.nn.utils.rnn import pad_sequence

from tests import toys
from tests.trials import spec_of
from tune_sgd.huggingface.settings import TransformersSettings


def texts(count, seed):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, 9, (count,), generator=generator)
    return [{"input_ids": torch.randint(1, 20, (n,), generator=generator)} for n in lengths]


#: In batches of 12 the last has one sample, so some ranks get none of it.
TRAIN, VALIDATION = texts(37, 0), texts(25, 1)


def build_model(config):
    kind, dropout = config.get("model", "bert"), 0.2 * config.get("random", False)
    if kind == "t5":
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
        options = {"dropout_rate": dropout, "decoder_start_token_id": 0}
        return tf.T5ForConditionalGeneration(tf.T5Config(vocab_size=20, **sizes, **options))
    if kind in ("gpt2", "lora"):
        rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], dropout)
        sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
        model = tf.GPT2LMHeadModel(
            tf.GPT2Config(vocab_size=20, initializer_range=0.3, **sizes, **rates)
        )
        if kind == "gpt2":
            return model
        import peft

        return peft.get_peft_model(model, peft.LoraConfig("CAUSAL_LM", r=2, fan_in_fan_out=True))
    rates = dict.fromkeys(["hidden_dropout_prob", "attention_probs_dropout_prob"], dropout)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    shape = tf.BertConfig(
        vocab_size=20, intermediate_size=8, initializer_range=0.3, num_labels=3, **sizes, **rates
    )
    return (tf.BertForMaskedLM if kind == "masked" else tf.BertForSequenceClassification)(shape)


class Collate:
    def __init__(self, config):
        self.kind, self.is_random = config.get("model", "bert"), config.get("random")

    def __call__(self, samples):
        ids = pad_sequence([sample["input_ids"] for sample in samples], batch_first=True)
        hidden = ids % 4 != 1 if self.kind == "masked" else ids == 0
        labels = ids[:, 0] % 3 if self.kind == "bert" else ids.masked_fill(hidden, -100)
        batch = {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}
        if self.is_random:
            batch["input_ids"] = ids.masked_fill(torch.rand(ids.shape) < 0.2, 1)
        return batch


def accuracy(prediction):
    scores, labels = prediction.predictions, prediction.label_ids
    scores, real = scores[0] if isinstance(scores, tuple) else scores, labels != -100
    return {"accuracy": (scores.argmax(-1) == labels)[real].mean(), "rows": len(labels)}


def build_trainer(config, kind=tf.Trainer, **keywords):
    """The global batch is 12, given per device."""
    ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
    options = {
        "num_train_epochs": 3,
        "per_device_train_batch_size": config.get("batch_size", 12) // ranks,
        "per_device_eval_batch_size": 12 // ranks,
        "optim": "sgd",
        "learning_rate": 0.3,
        "warmup_steps": 6,
        "eval_strategy": "epoch",
        "logging_steps": 3,
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": config.get("is_oracle", False),
    }
    arguments = tf.Seq2SeqTrainingArguments if kind is tf.Seq2SeqTrainer else tf.TrainingArguments
    args = arguments(
        config.get("folder", tempfile.gettempdir()), **options | config.get("args", {})
    )
    data = {"train_dataset": TRAIN, "eval_dataset": VALIDATION, "data_collator": Collate(config)}
    return kind(build_model(config), args, **data | {"compute_metrics": accuracy} | keywords)


def spec(creator=build_trainer, workers=2, settings=None, **config):
    settings = {"trainer_creator": creator, "num_workers": workers, **(settings or {})}
    return spec_of(TransformersSettings, config=config, **settings)


def plain(creator=build_trainer, **config):
    """The model after a plain `train`, and at each evaluation what was logged since the last."""
    trainer = toys.initial(creator, config | {"is_oracle": True})
    start, rows, row = toys.flat(trainer.model), [], {}
    trainer.train()
    for logs in trainer.state.log_history:
        row |= {k: v for k, v in logs.items() if not k.endswith(("runtime", "per_second", "step"))}
        if "eval_loss" in logs:
            rows, row = [*rows, row], {}
    assert (toys.flat(trainer.model) - start).abs().max() > 1e-3, "the oracle learned nothing"
    return trainer.model, rows

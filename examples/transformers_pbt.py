"""PBT on a transformers Trainer, which fine-tunes distilgpt2 on Python's language reference.

That text comes with Python, as `pydoc_data.topics` (Python Software Foundation; PSF licence).
"""

import argparse
import math
import tempfile
from pydoc_data.topics import topics

from ray import tune
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainingArguments,
    default_data_collator,
)

import tune_sgd
import tune_sgd.huggingface

BLOCK = 64


def blocks(tokenizer, texts):
    ids = tokenizer(" ".join(" ".join(texts).split()), verbose=False)["input_ids"]
    rows = (ids[start : start + BLOCK] for start in range(0, len(ids) - BLOCK, BLOCK))
    return [{"input_ids": row, "labels": row} for row in rows]


def make_trainer(config):
    tokenizer = AutoTokenizer.from_pretrained(config["model"])
    model = AutoModelForCausalLM.from_pretrained(config["model"]).requires_grad_(False)
    model.transformer.h[-2:].requires_grad_(True)  # Few enough weights for a CPU.
    held_out = [topics["lambda"], topics["yield"]]
    training = [topics[name] for name in ("specialnames", "string-methods", "types", "typesseq")]
    args = TrainingArguments(
        tempfile.gettempdir(),
        learning_rate=config["lr"],
        weight_decay=config["weight_decay"],
        per_device_train_batch_size=4,
        max_steps=config["steps"],
        warmup_steps=config["steps"] // 4,
        eval_strategy="steps",
        eval_steps=config["steps"] // 4,
    )
    data = {
        "train_dataset": blocks(tokenizer, training),
        "eval_dataset": blocks(tokenizer, held_out),
    }
    return Trainer(
        model, args, processing_class=tokenizer, data_collator=default_data_collator, **data
    )


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--population", type=int, default=3)
    parser.add_argument("--path", default="results/transformers_pbt")
    args = parser.parse_args(argv)

    space = {"lr": tune.loguniform(2e-5, 1e-3), "weight_decay": tune.uniform(0, 0.2)}
    experiment = tune_sgd.sweep(
        tune_sgd.huggingface.as_trainable(
            make_trainer, config={"model": args.model, "steps": args.steps}, num_workers=2
        ),
        space,
        path=args.path,
        metric="eval_loss",
        scheduler=tune_sgd.PopulationBasedTraining(hyperparam_mutations=space),
        num_samples=args.population,
        max_iterations=4,
        keep=1,
        seed=0,
    )
    print(f"Perplexity: {math.exp(experiment.history['eval_loss'].min()):.1f}")
    return experiment, AutoModelForCausalLM.from_pretrained(experiment.best_checkpoint())


if __name__ == "__main__":
    main()

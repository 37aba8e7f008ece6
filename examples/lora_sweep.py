"""PBT on LoRA adapters for distilgpt2, with checkpoints that leave out the frozen backbone.

The text is Python's language reference, `pydoc_data.topics` (Python Software Foundation; PSF
licence). It needs `pip install transformers peft`.
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from ray import tune
from transformers import AutoModelForCausalLM, AutoTokenizer

import tune_sgd

BLOCK = 64


def make_model(config):
    backbone = AutoModelForCausalLM.from_pretrained(config["model"])
    return get_peft_model(backbone, LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True))


def make_data(config):
    tokenizer = AutoTokenizer.from_pretrained(config["model"])

    def blocks(*names):
        text = " ".join(" ".join(topics[name] for name in names).split())
        ids = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
        return [{"input_ids": row, "labels": row} for row in ids.split(BLOCK)[:-1]]

    return blocks("specialnames", "string-methods", "types", "typesseq"), blocks("lambda", "yield")


def make_optimizer(model, config):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], config["lr"])


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--population", type=int, default=3)
    parser.add_argument("--path", default="results/lora_sweep")
    args = parser.parse_args(argv)

    trainable = tune_sgd.PyTorchTrainer.as_trainable(
        make_model,
        make_data,
        make_optimizer,
        config={"model": args.model},
        data_keys=["model"],
        batch_size=4,
        steps_per_iteration=4,
        num_workers=2,
        checkpoint_frozen=False,
    )
    space = {"lr": tune.loguniform(1e-4, 1e-2)}
    experiment = tune_sgd.sweep(
        trainable,
        space,
        path=args.path,
        metric="val_loss",
        scheduler=tune_sgd.PopulationBasedTraining(hyperparam_mutations=space),
        num_samples=args.population,
        max_iterations=3,
        seed=0,
    )
    size = Path(experiment.best_checkpoint(), "checkpoint.pt").stat().st_size
    perplexity = math.exp(experiment.history["val_loss"].min())
    print(f"Perplexity {perplexity:.1f}, in a checkpoint of {size / 1e6:.1f} MB")
    return experiment, experiment.best_model(make_model)


if __name__ == "__main__":
    main()

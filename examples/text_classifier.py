"""Fine-tunes a Hugging Face text classifier: dict batches, a padding collator and a warm-up.

Give it a CSV file with the columns text and label, or let it use a toy set of made-up reviews.
"""

import argparse
import itertools

import pandas as pd
import torch
from torch.utils.data import DataLoader, random_split
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorWithPadding,
    get_linear_schedule_with_warmup,
)

from tune_sgd import PyTorchTrainer


def toy_reviews():
    things = ["the film", "this book", "our meal", "the hotel room", "that concert", "the trip"]
    degrees = ["was", "was really", "turned out quite", "seemed so very"]
    verdicts = dict.fromkeys(["great", "lovely", "superb", "wonderful"], "good")
    verdicts |= dict.fromkeys(["awful", "dull", "terrible", "dreadful"], "bad")
    rows = [(" ".join(w), verdicts[w[2]]) for w in itertools.product(things, degrees, verdicts)]
    return pd.DataFrame(rows, columns=["text", "label"])


def make_model(config):
    return AutoModelForSequenceClassification.from_pretrained(
        config["model"], num_labels=config["classes"]
    )


def make_optimizer(model, config):
    return torch.optim.AdamW(model.parameters(), config["lr"])


def make_scheduler(optimizer, config):
    return get_linear_schedule_with_warmup(optimizer, config["steps"] // 10, config["steps"])


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--csv")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--num-workers", type=int, default=2)
    args = parser.parse_args(argv)

    table = pd.read_csv(args.csv, usecols=["text", "label"]).dropna() if args.csv else toy_reviews()
    texts = table["text"].astype(str).tolist()
    labels, classes = pd.factorize(table["label"])

    def make_data(config):
        tokenizer = AutoTokenizer.from_pretrained(config["model"])
        rows = [
            {**tokenizer(text, truncation=True), "labels": int(label)}
            for text, label in zip(texts, labels, strict=True)
        ]
        pad = DataCollatorWithPadding(tokenizer)
        train, validation = random_split(rows, [0.8, 0.2])
        return (
            DataLoader(train, batch_size=16, shuffle=True, collate_fn=pad),
            DataLoader(validation, batch_size=64, collate_fn=pad),
        )

    # No loss_creator: a dict batch goes in as model(**batch), and the output's loss is used.
    with PyTorchTrainer(
        make_model,
        make_data,
        make_optimizer,
        scheduler_creator=make_scheduler,
        scheduler_step_freq="batch",
        max_grad_norm=1.0,
        config={"model": args.model, "classes": len(classes), "lr": args.lr, "steps": args.steps},
        num_workers=args.num_workers,
        seed=0,
    ) as trainer:
        result = trainer.train(args.steps) | trainer.validate()
    print(f"Accuracy on {result['val_samples']} held-out texts: {result['val_accuracy']:.1%}")
    return result


if __name__ == "__main__":
    main()

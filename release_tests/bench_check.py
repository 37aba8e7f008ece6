"""What the check costs, and what validating on the whole set does."""

import itertools
import statistics
import tempfile
import time

import common
import torch
from ray import tune
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import tune_sgd
from tests.trials import Trials
from tune_sgd.checks.running import ALL, run_check
from tune_sgd.checks.search import Search

ROUNDS = 5


def first_setup_s(check):
    """The time before the first trial of the README's sweep trains, on new workers."""
    images, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(images / 16).float(), torch.tensor(labels))
    trainable = tune_sgd.PyTorchTrainer.as_trainable(
        lambda config: nn.Sequential(
            nn.Linear(64, config["width"]), nn.ReLU(), nn.Linear(config["width"], 10)
        ),
        lambda config: (digits, digits),
        lambda model, config: torch.optim.Adam(model.parameters(), config["lr"]),
        nn.CrossEntropyLoss,
        num_workers=2,
        check=check,
    )
    space = {"lr": tune.loguniform(1e-3, 0.03), "width": tune.choice([512]), "batch_size": 64}
    with tempfile.TemporaryDirectory() as folder:
        call = {"metric": "val_loss", "num_samples": 2, "max_iterations": 1, "progress": False}
        history = tune_sgd.sweep(trainable, space, path=folder, **call).history
    return history["time_setup_s"].max()


def transformer(config, trial):
    layer = nn.TransformerEncoderLayer(512, 8, 2048, batch_first=True)
    model = nn.Sequential(nn.TransformerEncoder(layer, 8), nn.Linear(512, 512))
    optimizer = torch.optim.AdamW(model.parameters(), config["lr"])
    data = torch.randn(80, 64, 512)
    model, optimizer, loader = trial.prepare(model, optimizer, DataLoader(data, 8))
    validation = trial.prepare_eval(DataLoader(data, 8))
    for _ in trial.epochs():
        model.train()
        for x in itertools.islice(loader, config.get("steps")):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), x).backward()
            optimizer.step()
        with torch.no_grad():
            model.eval()
            errors = [nn.functional.mse_loss(model(x), x) for x in validation]
        trial.report(val_loss=torch.stack(errors).mean())


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def large_model(trials, wanted):
    """The check's seconds, and those of 30 steps and 4 builds."""
    session = trials.of(transformer, lr=1e-4).session
    search = Search({("lr",): [1e-3]})
    checking_s = seconds(lambda: run_check(session, wanted, search, {"lr": 1e-4}))
    build_s = seconds(session.start)
    return checking_s, 4 * build_s + sum(row["time_train_s"] for row in trials.rows(3))


def validation_s(trials, is_split):
    trials.of(transformer, lr=1e-4, steps=1, settings={"shard_validation": is_split})
    return trials.rows(1)[0]["time_val_s"]


def main():
    added = [first_setup_s(True) - first_setup_s(False) for _ in range(1 + ROUNDS)][1:]
    common.target("The README's sweep, seconds added", statistics.median(added), most=1)
    trials = Trials()
    try:
        trials.of(transformer, lr=1e-4).session.start()
        for name, wanted in {"no pause": {*ALL} - {"pause"}, "all comparisons": ALL}.items():
            pairs = [large_model(trials, wanted) for _ in range(3)]
            ratio = statistics.median(checking / allowed for checking, allowed in pairs)
            common.target(f"A transformer, {name} / 30 steps and 4 builds", ratio, most=1)
        ratios = [validation_s(trials, False) / validation_s(trials, True) for _ in range(3)]
        print(f"Validation on 2 workers, whole set / split: {statistics.median(ratios):.2f}")
    finally:
        trials.close()
    common.finish()


if __name__ == "__main__":
    main()

"""One search for a Fashion-MNIST model, until a deadline: by_the_clock.py TUNER MODEL SEED ...

It leaves its results in the folder, from which `winner` gives the best model by validation.
"""

import multiprocessing
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

EPOCHS = 20
CORES = 2
#: For each, its ends and whether its scale is logarithmic. Integers give integers.
RANGES = {
    "lr": (1e-4, 1.0, True),
    "momentum": (0.0, 0.99, False),
    "weight_decay": (1e-6, 0.1, True),
    "dropout": (0.0, 0.7, False),
    "width": (32, 256, True),
    "batch_size": (32, 256, True),
}


def make_model(kind, config):
    width = config["width"]
    head = [nn.ReLU(), nn.Dropout(config["dropout"]), nn.Linear(width, 10)]
    if kind == "MLP":
        return nn.Sequential(nn.Flatten(), nn.Linear(784, width), *head)
    first = [nn.Conv2d(1, 8, 5, 2, 2), nn.BatchNorm2d(8), nn.ReLU()]
    second = [nn.Conv2d(8, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU()]
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(784, width), *head)


def make_optimizer(model, config):
    options = {key: config[key] for key in ("lr", "momentum", "weight_decay")}
    return torch.optim.SGD(model.parameters(), **options)


def load(folder):
    return tuple(TensorDataset(*part) for part in torch.load(folder.parent / "data.pt", mmap=True))


@torch.no_grad()
def accuracy(model, images, labels):
    return model.eval()(images).argmax(1).eq(labels).float().mean().item()


def train(kind, folder, config):
    """The peers' loop. It yields each epoch's accuracy, and saves a model that is the best yet."""
    torch.set_num_threads(1)
    (images, labels), validation = (part.tensors for part in load(folder))
    model = make_model(kind, config)
    optimizer = make_optimizer(model, config)
    for _ in range(EPOCHS):
        model.train()
        for rows in torch.randperm(len(images)).split(config["batch_size"]):
            optimizer.zero_grad()
            scores = model(images.index_select(0, rows))
            nn.functional.cross_entropy(scores, labels.index_select(0, rows)).backward()
            optimizer.step()
        score = accuracy(model, *validation)
        if all(score > float(each.stem) for each in folder.glob("*.pt")):
            torch.save(model, partial := folder / f"{time.time_ns()}.partial")
            partial.rename(folder / f"{score:.5f}.pt")
        yield score


def tunes_space():
    from ray import tune

    kinds = {(int, True): tune.lograndint, (float, True): tune.loguniform}
    return {
        key: kinds.get((type(low), is_log), tune.uniform)(low, high)
        for key, (low, high, is_log) in RANGES.items()
    }


def by_tune_sgd(kind, seed, folder, deadline):
    import tune_sgd

    trainable = tune_sgd.PyTorchTrainer.as_trainable(
        lambda config: make_model(kind, config),
        data_creator=lambda config: load(folder),
        optimizer_creator=make_optimizer,
        loss_creator=nn.CrossEntropyLoss,
    )
    goal = {"path": folder, "metric": "val_accuracy", "max_iterations": EPOCHS, "seed": seed}
    tune_sgd.init()
    seconds = deadline - time.time()
    tune_sgd.sweep(trainable, tunes_space(), search="adaptive", time_budget_s=seconds, **goal)


def by_asha(kind, seed, folder, deadline):
    import numpy as np
    import ray
    from ray import tune

    def trainable(config):
        for score in train(kind, folder, config):
            tune.report({"score": score})

    ray.init(address="local", num_cpus=CORES, include_dashboard=False)
    np.random.seed(seed)
    tune.run(
        trainable,
        config=tunes_space(),
        num_samples=-1,
        max_concurrent_trials=CORES + 1,
        scheduler=tune.schedulers.ASHAScheduler(metric="score", mode="max", max_t=EPOCHS),
        time_budget_s=deadline - time.time(),
        reuse_actors=True,
        storage_path=str(folder),
        verbose=0,
    )


def by_optuna(kind, seed, folder, deadline):
    import optuna
    from optuna.storages.journal import JournalFileBackend, JournalStorage

    def objective(trial):
        suggest = {int: trial.suggest_int, float: trial.suggest_float}
        config = {k: suggest[type(a)](k, a, b, log=log) for k, (a, b, log) in RANGES.items()}
        for epoch, score in enumerate(train(kind, folder, config), 1):
            trial.report(score, epoch)
            if trial.should_prune() or time.time() > deadline:
                raise optuna.TrialPruned
        return score

    def work(core):
        torch.manual_seed(seed * CORES + core)
        study = optuna.create_study(
            storage=JournalStorage(JournalFileBackend(str(folder / "study.log"))),
            study_name=f"search {seed}",
            direction="maximize",
            load_if_exists=True,
            sampler=optuna.samplers.TPESampler(seed=seed * CORES + core),
            pruner=optuna.pruners.HyperbandPruner(max_resource=EPOCHS),
        )
        study.optimize(objective, timeout=deadline - time.time())

    fork = multiprocessing.get_context("fork")
    workers = [fork.Process(target=work, args=(core,)) for core in range(CORES)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    sys.exit(any(worker.exitcode for worker in workers))


def winner(tuner, kind, folder):
    if tuner != "tune_sgd":
        return torch.load(max(folder.glob("*.pt")), weights_only=False)
    import tune_sgd

    return tune_sgd.load_experiment(folder).best_model(lambda config: make_model(kind, config))


if __name__ == "__main__":
    tuner, kind, seed, folder, deadline = sys.argv[1:]
    search = {"tune_sgd": by_tune_sgd, "ASHA": by_asha, "Optuna": by_optuna}[tuner]
    search(kind, int(seed), Path(folder), float(deadline))

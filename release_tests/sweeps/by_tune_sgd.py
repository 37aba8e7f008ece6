"""The sweep on tune_sgd, at its default strategy and back end."""

import ray
import torch
import work
from ray import tune
from torch import nn
from torch.utils.data import DataLoader

from tune_sgd import PyTorchTrainer, as_trainable

args = work.arguments("--reuse", "--own-loop")
folder, epochs = args.folder, args.epochs


def own_loop(config, trial):
    train, validation = trial.cached(work.load, folder)
    model, loader = work.make_model(folder), DataLoader(train, work.BATCH, shuffle=True)
    model, optimizer, loader = trial.prepare(model, work.make_optimizer(model, config), loader)
    validation = trial.prepare_eval(DataLoader(validation, work.BATCH))
    for _ in trial.epochs(epochs):
        for inputs, targets in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
        with torch.no_grad():
            correct = sum((model(inputs).argmax(1) == t).sum() for inputs, t in validation)
        trial.report(val_accuracy=correct / len(validation.dataset))


ray.init(address="local", num_cpus=1 + work.WORKERS, include_dashboard=False)
trainable = PyTorchTrainer.as_trainable(
    model_creator=lambda config: work.make_model(folder),
    data_creator=lambda config: work.load(folder),
    optimizer_creator=work.make_optimizer,
    loss_creator=nn.CrossEntropyLoss,
    batch_size=work.BATCH,
    num_workers=work.WORKERS,
)
analysis = tune.run(
    as_trainable(own_loop, num_workers=work.WORKERS) if args.own_loop else trainable,
    config={"lr": tune.grid_search(work.rates(args.trials))},
    stop={"training_iteration": args.epochs},
    reuse_actors=args.reuse,
    storage_path=str(folder / "results"),
    verbose=0,
)
work.hand_in(folder, (trial.last_result["val_accuracy"] for trial in analysis.trials))

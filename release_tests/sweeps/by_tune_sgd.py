"""The sweep on tune_sgd, at its default strategy and back end."""

import json
import tempfile
import time

import torch
import work
from ray import tune
from torch import nn
from torch.utils.data import DataLoader

import tune_sgd
from tune_sgd import PyTorchTrainer, as_trainable

args = work.arguments("--reuse", "--own-loop", "--tuned", "--one-call", "--growing", "--phases")
folder, epochs = args.folder, args.epochs
#: When the imports and `init` ended, and when each result came.
marks = [time.time()]


class Marks(tune.Callback):
    def on_trial_result(self, **_):
        marks.append(time.time())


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


workers = {"num_workers": work.WORKERS}
if args.growing:
    workers = {"num_workers": 1, "max_workers": work.WORKERS, "coordinator_cpus": 0}
tune_sgd.init(num_cpus=work.WORKERS + (not args.growing))
marks.append(time.time())
trainable = PyTorchTrainer.as_trainable(
    model_creator=lambda config: work.make_model(folder),
    data_creator=lambda config: work.load(folder),
    optimizer_creator=work.make_optimizer,
    loss_creator=nn.CrossEntropyLoss,
    batch_size=work.BATCH,
    **workers,
)
trainable = as_trainable(own_loop, num_workers=work.WORKERS) if args.own_loop else trainable
space, path = {"lr": tune.grid_search(work.rates(args))}, tempfile.mkdtemp(dir=folder)
if args.one_call:
    experiment = tune_sgd.sweep(
        trainable, space, path=path, metric="val_accuracy", max_iterations=epochs
    )
    work.hand_in(folder, experiment.trials["val_accuracy"])
else:
    options = {"callbacks": [Marks()]} if args.phases else {}
    if args.tuned:
        # What it takes for tune.run to keep the best epoch and our logs, as `sweep` does.
        saving = tune.CheckpointConfig(checkpoint_frequency=1)
        options = {"checkpoint_config": saving, "callbacks": tune_sgd.loggers()}
    analysis = tune.run(
        trainable,
        config=space,
        stop=work.tune_stopper(args) if args.target < 1 else {"training_iteration": epochs},
        reuse_actors=args.reuse,
        storage_path=path,
        verbose=0,
        **options,
    )
    work.hand_in(folder, (trial.last_result.get("val_accuracy", 0) for trial in analysis.trials))
    if args.phases:
        (folder / "marks.json").write_text(json.dumps(marks))

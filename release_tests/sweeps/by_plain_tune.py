"""The sweep on Tune alone: one process a trial, and warm actors."""

import tempfile

import ray
import torch
import work
from ray import tune

args = work.arguments("--threads")
folder, epochs = args.folder, args.epochs
cpus = work.WORKERS if args.threads else 1


def train(config):
    torch.set_num_threads(cpus)
    for accuracy in work.train_alone(folder, work.load(folder), config, epochs):
        tune.report({"val_accuracy": accuracy})


ray.init(address="local", num_cpus=work.WORKERS, include_dashboard=False)
analysis = tune.run(
    train,
    config={"lr": tune.grid_search(work.rates(args))},
    resources_per_trial={"cpu": cpus},
    stop=work.tune_stopper(args) if args.target < 1 else None,
    reuse_actors=True,
    storage_path=tempfile.mkdtemp(dir=folder),
    verbose=0,
)
work.hand_in(folder, (trial.last_result.get("val_accuracy", 0) for trial in analysis.trials))

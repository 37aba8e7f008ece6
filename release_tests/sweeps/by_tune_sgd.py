"""The sweep on tune_sgd, at its default strategy and back end."""

import ray
import work
from ray import tune
from torch import nn

from tune_sgd import PyTorchTrainer

args = work.arguments("--reuse")
folder = args.folder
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
    trainable,
    config={"lr": tune.grid_search(work.rates(args.trials))},
    stop={"training_iteration": args.epochs},
    reuse_actors=args.reuse,
    storage_path=str(folder / "results"),
    verbose=0,
)
work.hand_in(folder, (trial.last_result["val_accuracy"] for trial in analysis.trials))

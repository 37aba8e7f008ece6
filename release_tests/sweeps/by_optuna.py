"""The sweep on Optuna's `TorchDistributedTrial`, in one gloo group. Run it under torchrun."""

import optuna
import torch.distributed as dist
import work
from optuna_integration import TorchDistributedTrial
from torch.nn.parallel import DistributedDataParallel

args = work.arguments("--dataloader")
rates, data = work.rates(args), work.load(args.folder)
batches = work.loaded if args.dataloader else work.sliced


def objective(single_trial):
    trial = TorchDistributedTrial(single_trial)
    config = {"lr": trial.suggest_categorical("lr", rates)}
    model = DistributedDataParallel(work.make_model(args.folder), gradient_as_bucket_view=True)
    for epoch, accuracy in enumerate(work.train_by_hand(model, data, config, args.epochs, batches)):
        trial.report(accuracy, epoch)
    return accuracy


dist.init_process_group("gloo")
if dist.get_rank() == 0:
    grid = optuna.samplers.GridSampler({"lr": rates})
    study = optuna.create_study(direction="maximize", sampler=grid)
    study.optimize(objective, n_trials=args.trials)
    work.hand_in(args.folder, (trial.value for trial in study.trials))
else:
    for _ in rates:
        objective(None)
dist.destroy_process_group()

"""The sweep on Optuna with one process a core, which share a study in a journal file."""

import multiprocessing
import tempfile

import optuna
import torch
import work
from optuna.storages.journal import JournalFileBackend, JournalStorage

args = work.arguments()
path = f"{tempfile.mkdtemp(dir=args.folder)}/study.log"


def study():
    storage = JournalStorage(JournalFileBackend(path))
    return optuna.create_study(
        storage=storage, study_name="sweep", direction="maximize", load_if_exists=True
    )


def objective(trial):
    config = {"lr": trial.suggest_float("lr", 1e-4, 0.1)}
    accuracies = work.train_alone(args.folder, work.load(args.folder), config, args.epochs)
    for epoch, accuracy in enumerate(accuracies):
        trial.report(accuracy, epoch)
        if accuracy >= args.target:
            break
    return accuracy


def run_trial(_):
    trial = (own := study()).ask()
    own.tell(trial, accuracy := objective(trial))
    return accuracy


for rate in work.rates(args):
    study().enqueue_trial({"lr": rate})
torch.set_num_threads(1)
with multiprocessing.get_context("fork").Pool(work.WORKERS) as pool:
    any(accuracy >= args.target for accuracy in pool.imap_unordered(run_trial, range(args.trials)))
work.hand_in(args.folder, (trial.value for trial in study().trials if trial.value is not None))

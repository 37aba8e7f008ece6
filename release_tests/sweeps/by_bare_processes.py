"""The sweep with no tuner at all: two forked processes work through the rates."""

import multiprocessing

import torch
import work

args = work.arguments()


def trial(rate):
    for accuracy in work.train_alone(
        args.folder, work.load(args.folder), {"lr": rate}, args.epochs
    ):
        if accuracy >= args.target:
            break
    return accuracy


torch.set_num_threads(1)
with multiprocessing.get_context("fork").Pool(work.WORKERS) as pool:
    accuracies = []
    for accuracy in pool.imap_unordered(trial, work.rates(args)):
        accuracies.append(accuracy)
        if accuracy >= args.target:
            break
work.hand_in(args.folder, accuracies)

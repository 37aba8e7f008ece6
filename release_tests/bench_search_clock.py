"""The test accuracy that each tuner finds on Fashion-MNIST in a given time, start-up included."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import common
import fashion_mnist
import torch
from sweeps import by_the_clock

#: A part of the training set, so that a search on two cores tries dozens of configs.
TRAINING = 10_000
VALIDATION = 2_000
#: Each tuner, with its part of the time.
CONTENDERS = [("Optuna", 1), ("ASHA", 1), ("tune_sgd", 0.5), ("tune_sgd", 1)]


def search(tuner, kind, seed, scratch, seconds, test):
    """The winner's test accuracy in percent, and the seconds from the command to its exit."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    start = time.time()
    words = [by_the_clock.__file__, tuner, kind, seed, folder, start + seconds]
    done = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    seconds = time.time() - start
    return 100 * by_the_clock.accuracy(by_the_clock.winner(tuner, kind, folder), *test), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=40)
    parser.add_argument("--seeds", type=int, default=5)
    args = parser.parse_args()
    folder = fashion_mnist.locate()
    train, test = (fashion_mnist.load(folder, split).tensors for split in ("train", "t10k"))
    parts = slice(TRAINING), slice(-VALIDATION, None)
    with tempfile.TemporaryDirectory() as scratch:
        torch.save([[each[part].clone() for each in train] for part in parts], f"{scratch}/data.pt")
        for kind in ("MLP", "CNN"):
            runs = {each: [] for each in CONTENDERS}
            for seed in range(args.seeds):
                for (tuner, share), own in runs.items():
                    own.append(search(tuner, kind, seed, scratch, share * args.seconds, test))
            rows = []
            means = {}
            for each, own in runs.items():
                scores, seconds = zip(*own, strict=True)
                means[each] = statistics.fmean(scores)
                shown = " ".join(f"{score:.2f}" for score in scores)
                rows.append([each[0], statistics.fmean(seconds), f"{means[each]:.2f}", shown])
            common.print_table([kind, "seconds", "test accuracy, %", "by seed"], rows)
            lead = means["tune_sgd", 0.5] - means["Optuna", 1]
            common.target(f"{kind}, points above Optuna in half its time", lead, least=0)
    common.finish()


if __name__ == "__main__":
    main()

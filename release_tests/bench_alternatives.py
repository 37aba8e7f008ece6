"""Whole sweeps, from the command to its exit, beside tuners that give each trial one process."""

import argparse
import statistics
import tempfile
from pathlib import Path

import common
import fashion_mnist
from bench_sweeps import (
    BARE,
    GROWING,
    OPTUNA_ALONE,
    PLAIN,
    THREADS,
    V2_POLLED,
    WARM,
    digits,
    sweep,
    write_data,
)

ALL = [BARE, GROWING, PLAIN, WARM, OPTUNA_ALONE]
TARGET = 0.85


def contest(title, folder, names, trials, epochs, rounds):
    """The contenders take turns, once for each list of flags in `rounds`. Returns the rounds."""
    runs = [{n: sweep(n, folder, trials, epochs, *flags) for n in names} for flags in rounds]
    rows = [
        [n, *map(statistics.median, zip(*(run[n] for run in runs), strict=True)), ratio(runs, n)]
        for n in names
    ]
    common.print_table([title, "seconds", "accuracy", f"times the {BARE}"], rows)
    return runs


def ratio(runs, name, other=BARE):
    return statistics.median(run[name].seconds / run[other].seconds for run in runs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    choices = ["digits", "16", "64", "cnn", "target"]
    parser.add_argument("--only", nargs="+", choices=choices, default=choices)
    only = parser.parse_args().only
    images, labels = fashion_mnist.load(fashion_mnist.locate(), "train").tensors
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if "digits" in only:
            write_data(folder, *digits(), held_out=360)
            runs = contest("Digits, 16 trials", folder, ALL, 16, 5, [()] * 3)
            for ours in (GROWING, WARM):
                common.target(f"digits, {ours} / {PLAIN}", ratio(runs, ours, PLAIN), most=0.85)
        write_data(folder, images, labels, held_out=5000)
        if "16" in only:
            runs = contest("Fashion-MNIST, 16 trials", folder, ALL, 16, 2, [()] * 3)
            common.target(f"16 trials, {GROWING} / {PLAIN}", ratio(runs, GROWING, PLAIN), most=1)
            common.target(f"16 trials, {GROWING} / {BARE}", ratio(runs, GROWING), most=1.45)
        if "64" in only:
            runs = contest("Fashion-MNIST, 64 trials", folder, [BARE, GROWING], 64, 2, [()] * 3)
            common.target(f"64 trials, {GROWING} / {BARE}", ratio(runs, GROWING), most=1.15)
        write_data(folder, images, labels, held_out=5000, flat=False)
        if "cnn" in only:
            contest("CNN, 3 trials", folder, [*ALL, THREADS], 3, 3, [()])
        if "target" in only:
            rounds = [(f"--target={TARGET}", f"--draw={seed}") for seed in range(3)]
            runs = contest(
                f"CNN, to an accuracy of {TARGET}", folder, [*ALL, V2_POLLED], 16, 2, rounds
            )
            reached = min(each.accuracy for run in runs for each in run.values())
            common.require("the least accuracy that a sweep ended with", reached, least=TARGET)
    common.finish()


if __name__ == "__main__":
    main()

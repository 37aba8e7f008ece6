"""Whole sweeps, from the command to its exit, beside Ray Train and Optuna.

The machine's speed drifts, so tune_sgd runs before and after each peer, which is compared with the
mean of those two runs.
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import common
import fashion_mnist
import torch
from sklearn.datasets import load_digits

SCRIPTS = Path(__file__).resolve().parent / "sweeps"
# Not --standalone, which would look up this machine's name.
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
WARM, COLD, LOOP = "tune_sgd", "tune_sgd without reuse", "tune_sgd, own loop"
ONE_CALL, TUNED = "sweep", "tuned tune.run"
V2, V2_POLLED, V1 = "Train v2", "Train v2, short poll", "Train v1"
OPTUNA, OPTUNA_LOADER = "Optuna", "Optuna, DataLoader"
GROWING, PLAIN, BARE = "tune_sgd, 1 to 2 workers", "plain Tune", "bare processes"
THREADS, OPTUNA_ALONE = "plain Tune, 2 threads a trial", "Optuna, a process a core"
COMMANDS = {
    THREADS: [SCRIPTS / "by_plain_tune.py", "--threads"],
    OPTUNA_ALONE: [SCRIPTS / "by_optuna_alone.py"],
    GROWING: [SCRIPTS / "by_tune_sgd.py", "--reuse", "--growing"],
    PLAIN: [SCRIPTS / "by_plain_tune.py"],
    BARE: [SCRIPTS / "by_bare_processes.py"],
    WARM: [SCRIPTS / "by_tune_sgd.py", "--reuse"],
    COLD: [SCRIPTS / "by_tune_sgd.py"],
    LOOP: [SCRIPTS / "by_tune_sgd.py", "--reuse", "--own-loop"],
    ONE_CALL: [SCRIPTS / "by_tune_sgd.py", "--one-call"],
    TUNED: [SCRIPTS / "by_tune_sgd.py", "--reuse", "--tuned"],
    V2: [SCRIPTS / "by_ray_train.py"],
    V2_POLLED: [SCRIPTS / "by_ray_train.py", "--short-poll"],
    V1: [SCRIPTS / "by_ray_train.py", "--v1"],
    OPTUNA: [*TORCHRUN, SCRIPTS / "by_optuna.py"],
    OPTUNA_LOADER: [*TORCHRUN, SCRIPTS / "by_optuna.py", "--dataloader"],
}
FRAMEWORKS = {"lightning": [], "transformers": ["--transformers"]}
for framework, flags in FRAMEWORKS.items():
    COMMANDS[f"{WARM}, {framework}"] = [SCRIPTS / "by_framework.py", *flags]
    COMMANDS[f"{V2}, {framework}"] = [SCRIPTS / "by_framework.py", *flags, "--ray-train"]


class Outcome(NamedTuple):
    seconds: float
    #: The mean of the trials' last validation accuracies. With a target, the best.
    accuracy: float


def digits():
    images, labels = load_digits(return_X_y=True)
    return torch.tensor(images / 16).float(), torch.tensor(labels)


def write_data(folder, inputs, targets, held_out, flat=True):
    """As one file of tensors, so that no contender spends its time on decoding."""
    order = torch.randperm(len(inputs), generator=torch.Generator().manual_seed(0))
    parts = order[held_out:], order[:held_out]
    inputs = inputs.flatten(1) if flat else inputs
    torch.save([(inputs[rows], targets[rows]) for rows in parts], folder / "data.pt")


def sweep(name, folder, trials, epochs, *flags):
    sizes = f"--trials={trials}", f"--epochs={epochs}"
    command = [sys.executable, *COMMANDS[name], folder, *sizes, *flags]
    start = time.perf_counter()
    done = subprocess.run(command, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    seconds = time.perf_counter() - start
    if done.returncode:
        sys.exit(f"{done.stdout}\n{name} failed.")
    accuracies = json.loads((folder / "accuracies.json").read_text())
    (folder / "accuracies.json").unlink()
    has_target = any(flag.startswith("--target") for flag in flags)
    assert has_target or len(accuracies) == trials
    print(f"{name}: {seconds:.1f} s", flush=True)
    return Outcome(seconds, (max if has_target else statistics.mean)(accuracies))


def contest(title, folder, peers, trials, epochs, own=WARM):
    """Each peer's time as a multiple of tune_sgd's."""
    ours, theirs = [sweep(own, folder, trials, epochs)], {}
    ratios = {}
    for peer in peers:
        theirs[peer] = sweep(peer, folder, trials, epochs)
        ours.append(sweep(own, folder, trials, epochs))
        ratios[peer] = theirs[peer].seconds / statistics.mean(each.seconds for each in ours[-2:])
    usual = Outcome(*map(statistics.median, zip(*ours, strict=True)))
    common.print_table(
        [title, "seconds", "accuracy", "times tune_sgd's"],
        [[own, *usual, 1], *([peer, *theirs[peer], ratios[peer]] for peer in peers)],
    )
    gap = max(abs(each.accuracy - usual.accuracy) for each in theirs.values())
    common.require(f"{title}, the largest difference in accuracy", gap, most=0.01)
    return ratios


def cost_of_one_call(title, folder, trials, epochs, rounds=3):
    """The two take turns, and each `sweep` is compared with the mean of its two neighbours."""
    names = [TUNED, *[ONE_CALL, TUNED] * rounds]
    times = [sweep(name, folder, trials, epochs).seconds for name in names]
    ratios = [2 * times[n] / (times[n - 1] + times[n + 1]) for n in range(1, len(times), 2)]
    common.target(f"{title}, {ONE_CALL} / {TUNED}", statistics.median(ratios), most=1.03)


def phases(folder, trials, epochs, rounds=3):
    """Where the time of a short sweep goes."""
    runs = []
    for _ in range(rounds):
        start = time.time()
        sweep(WARM, folder, trials, epochs, "--phases")
        marks = json.loads((folder / "marks.json").read_text())
        ends = [start, *marks[:3], marks[-1], time.time()]
        runs.append([later - earlier for earlier, later in itertools.pairwise(ends)])
    names = ["imports", "init", "to the first result", "to the last result", "exit"]
    medians = map(statistics.median, zip(*runs, strict=True))
    common.print_table(["phase", "seconds"], zip(names, medians, strict=True))


def framework_contest(framework, folder, trials):
    ours, theirs = f"{WARM}, {framework}", f"{V2}, {framework}"
    growth = [sweep(name, folder, 1, 1, "--mutate").accuracy for name in (ours, theirs)]
    print(f"Resumed with 10 times the rate, {theirs} trains at {growth[1]:.3g} times.")
    common.require(f"{ours}, the growth of that rate", growth[0], least=9.999)
    times = contest(f"digits, {framework}", folder, [theirs], trials, epochs=5, own=ours)
    common.target(f"digits, {theirs} / {ours}", times[theirs], least=5)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=16)
    parts = ["digits", "phases", "loop", "one-call", "fashion", *FRAMEWORKS]
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--data", help="a folder with Fashion-MNIST")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if args.only in (None, "digits"):
            write_data(folder, *digits(), held_out=360)
            peers = [V2, COLD, V2_POLLED, V1, OPTUNA]
            times = contest("digits, 5 epochs", folder, peers, args.trials, epochs=5)
            for v2 in (V2, V2_POLLED):
                common.target(f"digits, {v2} / {WARM}", times[v2], least=15)
                common.target(f"digits, {v2} / {COLD}", times[v2] / times[COLD], least=2)
            common.target(f"digits, {V1} / {WARM}", times[V1], least=10)
        if args.only in (None, "phases"):
            write_data(folder, *digits(), held_out=360)
            phases(folder, args.trials, epochs=5)
        if args.only in (None, "loop"):
            write_data(folder, *digits(), held_out=360)
            times = contest("digits, own loop", folder, [V2_POLLED], args.trials, 5, own=LOOP)
            common.target(f"digits, {V2_POLLED} / {LOOP}", times[V2_POLLED], least=10)
        for framework in (each for each in FRAMEWORKS if args.only in (None, each)):
            write_data(folder, *digits(), held_out=360)
            framework_contest(framework, folder, args.trials)
        if args.only in (None, "one-call"):
            write_data(folder, *digits(), held_out=360)
            cost_of_one_call("digits", folder, args.trials, epochs=5)
        if args.only in (None, "one-call", "fashion"):
            data = fashion_mnist.load(fashion_mnist.locate(args.data), "train")
            write_data(folder, *data.tensors, held_out=5000)
        if args.only in (None, "one-call"):
            cost_of_one_call("Fashion-MNIST", folder, args.trials, epochs=2)
        if args.only in (None, "fashion"):
            # Ray Train would run the loop of Optuna, and start processes for each trial besides.
            peers = [OPTUNA, OPTUNA_LOADER]
            times = contest("Fashion-MNIST, 2 epochs", folder, peers, args.trials, epochs=2)
            common.target("Fashion-MNIST, the fastest peer / ours", min(times.values()), least=1.6)
    common.finish()


if __name__ == "__main__":
    main()

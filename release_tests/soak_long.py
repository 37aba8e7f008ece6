"""A sweep of 3,000 short trials. The time for each, and the driver's memory, must stay flat."""

import argparse
import tempfile
import time

import common
import psutil
from ray import tune

import tune_sgd

PARTS = 6


class Marks(tune.Callback):
    def __init__(self):
        self.marks = []

    def on_trial_complete(self, **_):
        self.marks.append((time.perf_counter(), psutil.Process().memory_info().rss / 2**20))


def train(config, trial):
    for epoch in trial.epochs(2):
        trial.report(loss=abs(config["x"] - 0.3) + 1 / (1 + epoch))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=3000)
    trials = parser.parse_args().trials
    common.start_ray(num_cpus=2)
    with tempfile.TemporaryDirectory() as folder:
        experiment = tune_sgd.sweep(
            tune_sgd.as_trainable(train, num_workers=0),
            {"x": tune.uniform(0, 1)},
            path=folder,
            metric="loss",
            num_samples=trials,
            max_iterations=2,
            callbacks=[callback := Marks()],
            progress=False,
        )
    size = trials // PARTS
    parts = [callback.marks[start : start + size] for start in range(0, size * PARTS, size)]
    ms = [1000 * (part[-1][0] - part[0][0]) / (size - 1) for part in parts]
    mib = [part[-1][1] for part in parts]
    ends = range(size, trials + 1, size)
    common.print_table(["trials", "ms a trial", "driver, MiB"], zip(ends, ms, mib, strict=True))
    common.require("results lost or doubled", abs(len(experiment.history) - 2 * trials), most=0)
    common.target("time for a trial, last sixth / first", ms[-1] / ms[0], most=1.25)
    common.target("the driver's memory, last sixth / first", mib[-1] / mib[0], most=1.1)
    common.finish()


if __name__ == "__main__":
    main()

"""Learning curves on which a search can be replayed: two public sets, and made-up ones.

A task has a `space`, and `curve(config)` gives 50 epochs' values, of which lower is better.
"""

import functools
import json
import math
import zlib
from pathlib import Path

import numpy as np
from ray import tune

EPOCHS = 50
_TIMES = np.arange(1, EPOCHS + 1)


class LCBench:
    """The validation error of an MLP, as YAHPO Gym's surrogate predicts it."""

    space = {
        "batch_size": tune.lograndint(16, 513),
        "learning_rate": tune.loguniform(1e-4, 0.1),
        "momentum": tune.uniform(0.1, 0.99),
        "weight_decay": tune.uniform(1e-5, 0.1),
        "num_layers": tune.randint(1, 6),
        "max_units": tune.lograndint(64, 1025),
        "max_dropout": tune.uniform(0, 1),
    }

    def __init__(self, folder, code):
        self.folder = folder
        self.code = code

    def curve(self, config, epochs=EPOCHS):
        # Its first epoch is the untrained model's.
        rows = [[1 + epoch, *(config[key] for key in self.space)] for epoch in _TIMES[:epochs]]
        inputs = {"x_cat": np.full((epochs, 1), self.code, np.int32), "x_cont": np.float32(rows)}
        return 100.0 - _surrogate(self.folder).run(None, inputs)[0][:, 1].astype(float)


class TaskSet:
    """The validation loss of a text classifier under the nearest of 1,000 recorded configs."""

    space = {
        "learning_rate": tune.loguniform(1e-8, 10),
        "1 - beta1": tune.loguniform(1e-4, 1),
        "1 - beta2": tune.loguniform(1e-6, 1),
        "epsilon": tune.loguniform(1e-10, 1e3),
        "l1": tune.loguniform(1e-8, 10),
        "l2": tune.loguniform(1e-8, 10),
        "linear_decay": tune.loguniform(1e-7, 1e-4),
        "exponential_decay": tune.loguniform(1e-6, 1e-3),
    }

    def __init__(self, configs, losses):
        self.logs = np.log(np.where([0, 1, 1, 0, 0, 0, 0, 0], 1 - configs.astype(float), configs))
        self.widths = np.log([each.upper / each.lower for each in self.space.values()])
        self.losses = losses[:, 1:].astype(float)
        self.lowest = np.nanmin(self.losses)

    def curve(self, config, epochs=EPOCHS):
        gaps = (self.logs - np.log([config[key] for key in self.space])) / self.widths
        return self.losses[(gaps**2).sum(1).argmin(), :epochs]


class MadeUp:
    """A loss that falls to a floor, which rises with the distance from a hidden best config."""

    def __init__(self, kind, seed):
        self.kind = kind
        self.best = np.random.default_rng(seed).uniform(0.15, 0.85, 3)
        self.space = {f"x{n}": tune.uniform(0, 1) for n in range(15 if kind == "irrelevant" else 3)}
        if kind == "choices":
            self.space |= {f"c{n}": tune.choice(list("abcde")) for n in range(3)}

    def curve(self, config, epochs=EPOCHS):
        gaps = np.array([config[f"x{n}"] for n in range(3)]) - self.best
        wrong = sum(config.get(f"c{n}", letter) != letter for n, letter in enumerate("dae"))
        floor = 1 - math.exp(-3 * (gaps**2).sum() - 0.2 * wrong)
        # The better a slow starter ends, the longer it takes: its curve crosses the others'.
        pace = 1 + 14 * (1 - floor) ** 2 if self.kind == "slow starter" else 5
        values = floor + (1.5 - floor) * np.exp(-_TIMES / pace)
        if self.kind == "warm-up":
            # The lower its x0, the longer it stays flat, and the better it ends.
            floor = 1 - math.exp(-3 * (gaps[1:] ** 2).sum() - config["x0"])
            values = floor + (1.5 - floor) / (1 + np.exp((_TIMES - 14 * (1 - config["x0"])) / 2))
        rng = np.random.default_rng(zlib.crc32(repr(sorted(config.items())).encode()))
        return (values + rng.normal(0, 0.05 * (self.kind == "noise"), EPOCHS))[:epochs]


def replay(search, task, at_once=1):
    """Each epoch's value, in order. So many jobs run side by side, all at one speed."""
    values = []
    running = []
    while True:
        while len(running) < at_once and (job := search.ask()):
            curve = task.curve(job.config, job.stop)[job.start :]
            running.append((job.trial_id, list(enumerate(curve, job.start + 1))))
        if not running:
            return values
        for trial_id, epochs in running:
            epoch, value = epochs.pop(0)
            search.tell(trial_id, epoch, value)
            values.append(value)
            if not math.isfinite(value):
                epochs.clear()
        running = [each for each in running if each[1]]


@functools.cache
def _surrogate(folder):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(Path(folder, "lcbench_yahpo.onnx"), options)


def public(folder):
    """The tasks of each set. The constants of the search were chosen on those at even places."""
    codes = json.loads(Path(folder, "lcbench_encoding.json").read_text())["OpenML_task_id"]
    recorded = np.load(Path(folder, "taskset_imdb.npz"))
    return {
        "LCBench": [LCBench(folder, n) for k, n in codes.items() if k not in ("#na#", "167083")],
        "TaskSet": [TaskSet(recorded["configs"], each) for each in recorded["valid_loss"]],
    }


def made_up():
    kinds = ("choices", "irrelevant", "noise", "slow starter", "warm-up")
    return {kind: [MadeUp(kind, seed) for seed in range(2)] for kind in kinds}

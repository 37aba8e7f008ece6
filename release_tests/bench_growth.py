"""max_workers and virtual_workers: what they cost, and what growing gains under ASHA."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import bench_loop
import common
import ray
import torch
from ray import tune
from torch import nn

from tests import toys
from tests.trials import Trials, spec_of
from tune_sgd import PyTorchTrainer, load_experiment
from tune_sgd.runners.operator.settings import OperatorSettings

DEVICES = 8


def cost_of_turns(workers, rounds=61, steps=50):
    """A step of 4 virtual ranks beside one of micro-batches of their size. The two take turns."""
    common_settings = {
        "model_creator": bench_loop.make_model,
        "data_creator": lambda config: bench_loop.load(),
        "optimizer_creator": bench_loop.make_optimizer,
        "loss_creator": nn.CrossEntropyLoss,
        "batch_size": 256,
        "steps_per_iteration": steps,
        "num_workers": workers,
    }
    ways = {"virtual_workers": 4}, {"micro_batch_size": 64}
    both = [Trials().start(spec_of(OperatorSettings, **common_settings, **way)) for way in ways]
    try:
        times = [[each.rows(1)[0]["time_train_s"] for each in both] for _ in range(1 + rounds)][1:]
    finally:
        for each in both:
            each.close()
    ratio = statistics.median(virtual / micro for virtual, micro in times)
    common.target(f"virtual ranks / micro-batches, on {workers}", ratio, most=1)


class EmulatedDevice(nn.Identity):
    """Stands for a device that needs 1 ms a sample, so that 2 cores can play 8 workers."""

    def forward(self, inputs):
        time.sleep(1e-3 * len(inputs) * self.training)
        return inputs


def emulated_asha(folder, **workers):
    """Returns the seconds from the start of Ray to the sweep's end, and each result's score."""
    trainable = PyTorchTrainer.as_trainable(
        lambda config: nn.Sequential(EmulatedDevice(), toys.mlp({"width": 32, "dropout": 0.1})),
        lambda config: (toys.points(1536), toys.points(128, seed=1)),
        toys.sgd,
        batch_size=128,
        seed=0,
        virtual_workers=DEVICES,
        coordinator_cpus=0,
        **workers,
    )
    draws = torch.rand(32, generator=torch.Generator().manual_seed(0))
    start = time.perf_counter()
    common.start_ray(DEVICES)
    analysis = tune.run(
        trainable,
        config={"lr": tune.grid_search((10 ** (-4 + 3 * draws)).tolist())},
        scheduler=tune.schedulers.ASHAScheduler(metric="val_loss", mode="min", max_t=64),
        reuse_actors=True,
        storage_path=tempfile.mkdtemp(dir=folder),
        verbose=0,
    )
    seconds = time.perf_counter() - start
    ray.shutdown()
    rows = load_experiment(analysis).history
    print(f"{workers}: {seconds:.1f} s, {rows['num_workers'].value_counts().to_dict()}", flush=True)
    return seconds, rows.set_index(["lr", "training_iteration"])["val_loss"]


def asha_contest(folder):
    seconds, scores = emulated_asha(folder, num_workers=1, max_workers=DEVICES)
    fixed = {count: emulated_asha(folder, num_workers=count) for count in (1, 2, 4, DEVICES)}
    common.print_table(
        ["EMULATED devices, workers", "seconds", "iterations", "best val_loss"],
        [
            [name, own_s, len(own), own.min()]
            for name, (own_s, own) in {f"1 to {DEVICES}": (seconds, scores), **fixed}.items()
        ],
    )
    common.target("one worker a trial / growing", fixed[1][0] / seconds, least=1.25)
    common.target("the best fixed count / growing", min(fixed.values())[0] / seconds, least=1)
    # ASHA stops trials by the order in which results arrive, so only the shared rows compare.
    gap = max((own / scores - 1).abs().max() for _, own in fixed.values())
    common.require("the largest relative difference in a score", gap, most=1e-4)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["turns", "asha"])
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for workers in (1, 2) if only in (None, "turns") else ():
            cost_of_turns(workers)
        if only in (None, "asha"):
            asha_contest(folder)
    common.finish()


if __name__ == "__main__":
    main()

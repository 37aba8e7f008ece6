"""What a sweep spends outside training: on starts, pauses and exploits, and as it grows."""

import os
import statistics
import tempfile
import time

import common
import models
import ray
import torch
from ray import tune
from torch import nn
from torch.utils.data import TensorDataset

import tune_sgd
from tune_sgd import PopulationBasedTraining, PyTorchTrainer

SMALL = {
    "model_creator": lambda config: models.mlp(64, 256, 10),
    "data_creator": lambda config: TensorDataset(torch.randn(640, 64), torch.randint(10, (640,))),
    "loss_creator": nn.CrossEntropyLoss,
    "batch_size": 64,
    "num_workers": 2,
}


class Gaps(tune.Callback):
    """For each result, its trial and the seconds since the last one that were not its own work."""

    def setup(self, **_):
        self.rows, self.last = [], time.perf_counter()

    def on_trial_result(self, iteration, trials, trial, result, **_):
        now = time.perf_counter()
        self.rows.append((trial.trial_id, result, now - self.last - result["time_this_iter_s"]))
        self.last = now


def sweep(folder, trials, iterations, **options):
    """The rows of `Gaps`, and the seconds that the whole call took."""
    gaps, start = Gaps(), time.perf_counter()
    tune.run(
        PyTorchTrainer.as_trainable(**SMALL),
        config={"lr": tune.uniform(0.01, 0.1)},
        num_samples=trials,
        stop={"training_iteration": iterations},
        reuse_actors=True,
        storage_path=folder,
        callbacks=[gaps],
        verbose=0,
        **options,
    )
    return gaps.rows, time.perf_counter() - start


def change_overs(folder):
    rows, _ = sweep(folder, trials=20, iterations=2)
    cold, *warm = (gap for _, result, gap in rows if result["training_iteration"] == 1)
    pbt = PopulationBasedTraining(
        hyperparam_mutations={"lr": tune.uniform(0.01, 0.1)}, quantile_fraction=0.5
    )
    rows, _ = sweep(folder, 8, 15, scheduler=pbt, metric="train_loss", mode="min")
    rates, exploits = {}, []
    for trial, result, gap in rows:
        if rates.get(trial, result["lr"]) != result["lr"]:
            exploits.append(gap)
        rates[trial] = result["lr"]
    medians = statistics.median(warm), statistics.median(exploits)
    common.print_table(
        ["cold start, s", "change-over, s", "exploit, s", "exploits"],
        [[cold, *medians, len(exploits)]],
    )
    common.target("a warm change-over / a cold start", medians[0] / cold, most=0.02)
    common.target("a warm exploit / a cold start", medians[1] / cold, most=0.05)


class Pausing(tune.schedulers.FIFOScheduler):
    def on_trial_result(self, controller, trial, result):
        return self.PAUSE


def pauses_and_starts(folder, workers):
    """Under `sweep`, so each gap also holds the last result's checkpoint, logs and ledger."""
    trainable = PyTorchTrainer.as_trainable(
        **SMALL | {"num_workers": workers, "resources_per_worker": {"CPU": 2 // workers}}
    )

    def median_ms(is_first, **options):
        tune_sgd.sweep(
            trainable,
            {"lr": tune.uniform(0.01, 0.1)},
            path=tempfile.mkdtemp(dir=folder),
            metric="train_loss",
            callbacks=[gaps := Gaps()],
            progress=False,
            **options,
        )
        rows = gaps.rows[1:]
        own = [gap for _, result, gap in rows if (result["training_iteration"] == 1) == is_first]
        return 1e3 * statistics.median(own)

    start_ms = median_ms(True, num_samples=60, max_iterations=2)
    pause_ms = median_ms(False, num_samples=10, max_iterations=10, scheduler=Pausing())
    common.target(f"the start of a new trial on {workers}, ms", start_ms, most=50)
    common.target(f"a pause and a resume on {workers}, ms", pause_ms, most=50)


def growth(folder):
    """Without the cold start, which would hide any growth."""

    def warm_seconds(trials, iterations):
        rows, seconds = sweep(folder, trials, iterations)
        return seconds - rows[0][2]

    for name, small, large in [("trials", (30, 5), (300, 5)), ("iterations", (1, 200), (1, 2000))]:
        before, tenfold, after = (warm_seconds(*size) for size in (small, large, small))
        common.print_table(
            [name, "before, s", "tenfold, s", "after, s"], [[small, before, tenfold, after]]
        )
        common.target(f"ten times the {name}", 2 * tenfold / (before + after), most=11)


def main():
    common.start_ray(num_cpus=3)
    with tempfile.TemporaryDirectory() as folder:
        for workers in (1, 2):
            pauses_and_starts(folder, workers)
        growth(folder)
        # A cold start is that of new processes, as on a cluster.
        ray.shutdown()
        os.environ["TUNE_SGD_FORK"] = "0"
        common.start_ray(num_cpus=3)
        change_overs(folder)
    common.finish()


if __name__ == "__main__":
    main()

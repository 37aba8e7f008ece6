"""300 trials on one warm pool must not grow it, and pools that start at once must not collide."""

import os
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor

import common
import psutil
from ray import tune

from tests import toys
from tune_sgd import PyTorchTrainer, TrainingOperator


def start_unforked(cpus):
    """A forked worker's own memory also grows as it writes to inherited pages, which is no leak."""
    os.environ["TUNE_SGD_FORK"] = "0"
    common.start_ray(num_cpus=cpus)


def footprint(who):
    if os.getenv("TUNE_SGD_CHECKING"):
        return {}  # The check would refuse these, which do differ with the number of workers.
    process = psutil.Process()
    return {
        f"{who}/MiB": process.memory_full_info().uss / 2**20,
        f"{who}/descriptors": process.num_fds(),
        f"{who}/threads": process.num_threads(),
        f"{who}/pid": os.getpid(),
    }


class Measured(TrainingOperator):
    def validate(self, iterator, info):
        return super().validate(iterator, info) | footprint(f"rank {self.world_rank}")


def many_trials():
    bound = PyTorchTrainer.as_trainable(
        **toys.REGRESSION, training_operator_cls=Measured, num_workers=2
    )

    class Coordinator(bound):
        def step(self):
            return super().step() | footprint("coordinator")

    with tempfile.TemporaryDirectory() as folder:
        analysis = tune.run(
            Coordinator,
            # A leaked run of this width would cost half a MiB.
            config={"width": 10_000, "lr": 1e-5, "strategy": tune.choice(["ddp", "ps"])},
            num_samples=300,
            stop={"training_iteration": 1},
            reuse_actors=True,
            max_concurrent_trials=1,
            storage_path=folder,
            verbose=0,
        )
    rows = [trial.last_result for trial in analysis.trials]
    for who in ("coordinator", "val_rank 0", "val_rank 1"):
        common.require(f"{who}, processes", len({row[f"{who}/pid"] for row in rows}), most=1)
        for what, most in (("MiB", 1.03), ("descriptors", 1), ("threads", 1)):
            early, late = (
                statistics.median(r[f"{who}/{what}"] for r in part)
                for part in (rows[20:40], rows[-20:])
            )
            common.require(
                f"{who}, {what}, last 20 trials / trials 21 to 40", late / early, most=most
            )


def pools_at_once():
    def train(_):
        with PyTorchTrainer(**toys.REGRESSION, **toys.PLAIN, num_workers=2) as trainer:
            trainer.train()
            return toys.weights(trainer)

    expected = toys.flat(toys.plain_training())
    with ThreadPoolExecutor(2) as threads:
        results = [weights for _ in range(10) for weights in threads.map(train, range(2))]
    common.require(
        "pools that trained right",
        sum((w - expected).abs().max().item() < 1e-5 for w in results),
        least=20,
    )


if __name__ == "__main__":
    start_unforked(cpus=4)
    many_trials()
    pools_at_once()
    common.finish()

"""50 seeded kills, at random moments and of random ranks. Every run must end as if unbroken."""

import contextlib
import os
import random
import signal
import threading
import time

import common
import torch

from tests import toys
from tune_sgd import PyTorchTrainer
from tune_sgd.errors import ReplicaLostError

KILLS_EACH = 10
STEPS = 300
POOLS = [
    {"num_workers": 2, "backend": "gloo"},
    {"num_workers": 2},
    {"num_workers": 3},
    {"num_workers": 3, "strategy": "ps"},
    {"num_workers": 2, "strategy": "ps", "backend": "gloo"},
]


def seconds_to_notice(pool):
    with PyTorchTrainer(**toys.REGRESSION, **pool) as run:
        victim = run.apply_all_workers(os.getpid)[-1]
        threading.Timer(1, os.kill, (victim, signal.SIGKILL)).start()
        start = time.perf_counter()
        with contextlib.suppress(ReplicaLostError):
            run.train(10**6)
        return time.perf_counter() - start - 1


def main():
    common.start_ray(num_cpus=4)
    common.require("seconds from a kill to its error", max(map(seconds_to_notice, POOLS)), most=5)
    rng = random.Random(0)
    wrong = restarts = 0
    for pool in POOLS:
        with PyTorchTrainer(
            **toys.REGRESSION, **pool, config={"dropout": 0.1}, batch_size=6, max_retries=1
        ) as run:
            start = run.state_dict()
            expected = run.train(STEPS)
            unbroken = toys.weights(run)
            for _ in range(KILLS_EACH):
                run.load_state_dict(start)
                victim = rng.choice(run.apply_all_workers(os.getpid))
                delay_s = rng.uniform(0, 1.1) * expected["time_train_s"]
                killer = threading.Timer(delay_s, os.kill, (victim, signal.SIGKILL))
                killer.start()
                result = run.train(STEPS)
                killer.join()
                same = torch.equal(toys.weights(run), unbroken)
                wrong += not (same and toys.scores(result) == toys.scores(expected))
            restarts += run.validate()["restarts"]
    common.require("recoveries", restarts, least=KILLS_EACH * len(POOLS))
    common.require("runs that differ from the unbroken one", wrong, most=0)
    common.finish()


if __name__ == "__main__":
    main()

"""Saving and restoring a model of 400 MB on two replicas, beside plain torch in one process."""

import ctypes
import itertools
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import common
import models
import psutil
import torch
from torch.utils.data import TensorDataset

from tune_sgd import PyTorchTrainer

ROUNDS = 7
WIDTH = 2500
BASELINES = {"save": "torch.save", "restore": "torch.load", "restore, another seed": "torch.load"}


def make_model(config):
    return models.mlp(*[WIDTH] * 17)


def make_trainer(seed):
    data = TensorDataset(torch.randn(2, WIDTH), torch.randn(2, WIDTH))
    return PyTorchTrainer(make_model, lambda config: data, num_workers=2, seed=seed)


def seconds_of(call):
    os.sync()
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def save_durably(model, path):
    with path.open("wb") as file:
        torch.save(model.state_dict(), file)
        file.flush()
        os.fsync(file.fileno())


def trimmed_pid():
    """Hands freed memory back, so that using it again counts as growth."""
    ctypes.CDLL(None).malloc_trim(0)
    return os.getpid()


def extra_bytes(call, trainer):
    """The most that any process grows during the call, apart from the page cache."""
    pids = [trimmed_pid(), *trainer.apply_all_workers(trimmed_pid)]

    def private():
        infos = [psutil.Process(pid).memory_info() for pid in pids]
        return [info.rss - info.shared for info in infos]

    before, most = private(), 0
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(call)
        while not running.done():
            most = max(most, *(now - then for now, then in zip(private(), before, strict=True)))
            time.sleep(0.002)
        running.result()
    return most


def measure(folder):
    """For each call, its median seconds and the extra copies of the model that it holds."""
    # Restored in turns, so that the trainer never has the seed of the next already.
    files = [folder / f"seed-{seed}.pt" for seed in (1, 2)]
    for seed, file in enumerate(files, 1):
        with make_trainer(seed) as stranger:
            stranger.save(file)
    strangers, model = itertools.cycle(files), make_model({})
    size = sum(parameter.nbytes for parameter in model.parameters())
    with make_trainer(seed=0) as trainer:
        calls = {
            "torch.save": lambda: torch.save(model.state_dict(), folder / "plain.pt"),
            # What a save needs in order to outlast a power cut.
            "torch.save, fsync": lambda: save_durably(model, folder / "durable.pt"),
            "save": lambda: trainer.save(folder / "ours.pt"),
            "torch.load": lambda: model.load_state_dict(torch.load(folder / "plain.pt")),
            "restore": lambda: trainer.restore(folder / "ours.pt"),
            # Which a checkpoint of another seed runs again.
            "model_creator": lambda: make_model({}),
            "restore, another seed": lambda: trainer.restore(next(strangers)),
        }
        rounds = [{name: seconds_of(call) for name, call in calls.items()} for _ in range(ROUNDS)]
        return (
            {name: statistics.median(each[name] for each in rounds) for name in calls},
            {name: extra_bytes(call, trainer) / size for name, call in calls.items()},
        )


def main():
    common.start_ray(num_cpus=2)
    with tempfile.TemporaryDirectory() as folder:
        seconds, copies = measure(Path(folder))
    common.print_table(
        ["", "seconds", "extra copies"], [[n, seconds[n], copies[n]] for n in seconds]
    )
    for name, plain in BASELINES.items():
        common.target(f"{name} / {plain}", seconds[name] / seconds[plain], most=2)
        common.target(f"{name}, extra copies in one process", round(copies[name], 1), most=1)
    common.finish()


if __name__ == "__main__":
    main()

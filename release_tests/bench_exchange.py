"""Milliseconds a step and memory a replica, for each way of exchanging gradients.

Every contender has a pool of its own. They take turns, round after round. A ratio is taken within
each round, since the machine's speed drifts, and the median counts.
"""

import argparse
import contextlib
import functools
import statistics
import time

import common
import fashion_mnist
import models
import psutil
import torch
from torch import nn
from torch.utils.data import TensorDataset

from tune_sgd import PyTorchTrainer

BATCH = 64
OURS = {"gloo": {"backend": "gloo"}, "shm": {}, "ps": {"strategy": "ps"}}
BY_HAND = {"no exchange": False, "plain DDP": True}


def noise(shape, steps):
    return lambda: TensorDataset(
        torch.randn(BATCH * steps, *shape), torch.randint(10, (BATCH * steps,))
    )


def sgd(model, config=None):
    return torch.optim.SGD(model.parameters(), 0.01, 0.9)


def prepare_by_hand(exchange, operator):
    """An epoch as one would write it with no library, slicing tensors instead of a DataLoader."""
    model, (inputs, targets) = operator.model, operator.config["data"].tensors
    model = nn.parallel.DistributedDataParallel(model) if exchange else model
    optimizer, rank, ranks = sgd(model), operator.world_rank, operator.world_size

    def epoch():
        for batch in torch.randperm(len(inputs)).split(BATCH):
            own = batch.tensor_split(ranks)[rank]
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs[own]), targets[own]).backward()
            optimizer.step()

    operator.epoch_by_hand = epoch


def memory_mib():
    return psutil.Process().memory_full_info().uss / 2**20


def contest(make_model, make_data, names, rounds, num_workers=2):
    """For each contender, the milliseconds a step in each round, and the MiB of a replica."""
    with contextlib.ExitStack() as stack:
        trainers, epochs = {}, {}
        for name in names:
            trainers[name] = trainer = stack.enter_context(
                PyTorchTrainer(
                    lambda config: make_model(),
                    lambda config: config.setdefault("data", make_data()),
                    sgd,
                    nn.CrossEntropyLoss,
                    batch_size=BATCH,
                    num_workers=num_workers,
                    **OURS.get(name, {"backend": "gloo"}),
                )
            )
            epochs[name] = trainer.train
            if name in BY_HAND:
                trainer.apply_all_operators(functools.partial(prepare_by_hand, BY_HAND[name]))
                epochs[name] = lambda t=trainer: t.apply_all_operators(
                    lambda op: op.epoch_by_hand()
                )
        steps = -(-len(make_data()) // BATCH)
        times = {name: [] for name in names}
        for _ in range(rounds + 1):
            for name in names:
                start = time.perf_counter()
                epochs[name]()
                times[name].append((time.perf_counter() - start) / steps * 1000)
        return (
            {name: times[name][1:] for name in names},
            {name: max(trainers[name].apply_all_workers(memory_mib)) for name in names},
        )


def ratio(ms, name, other):
    return statistics.median(a / b for a, b in zip(ms[name], ms[other], strict=True))


def least_gain(ms):
    return min(ratio(ms, "gloo", "shm"), ratio(ms, "gloo", "ps"))


def optimizer_mib(num_workers):
    def held(operator):
        states = operator.optimizer.state.values()
        return sum(t.untyped_storage().nbytes() for state in states for t in state.values()) / 2**20

    with PyTorchTrainer(
        lambda config: models.mlp(784, 1024, 1024, 10),
        lambda config: noise((784,), 1)(),
        lambda model, config: torch.optim.Adam(model.parameters()),
        nn.CrossEntropyLoss,
        strategy="ps",
        num_workers=num_workers,
    ) as trainer:
        trainer.train()
        return max(trainer.apply_all_operators(held))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="a folder with Fashion-MNIST")
    args = parser.parse_args()
    folder = fashion_mnist.locate(args.data)
    fashion, tiny = "Fashion-MNIST, MLP 784-256-10", "MLP, 19 k parameters"
    work = {
        fashion: (lambda: models.mlp(784, 256, 10), lambda: fashion_mnist.load(folder, "train")),
        tiny: (lambda: models.mlp(64, 256, 10), noise((64,), 100)),
        "small CNN, 207 k": (models.small_cnn, noise((1, 28, 28), 15)),
        "MLP, 1.9 M": (lambda: models.mlp(784, 1024, 1024, 10), noise((784,), 15)),
        "small ResNet, 78 k": (models.small_resnet, noise((1, 28, 28), 5)),
    }
    common.start_ray(num_cpus=12)
    names = [*BY_HAND, *OURS]
    # The tiny model's step is mostly gloo's waiting, which varies by a quarter between rounds.
    rounds = {fashion: 21, tiny: 201}
    for name, each in work.items():
        ms, mib = contest(*each, names, rounds.get(name, 41))
        common.print_table(
            [name, *names],
            [["ms a step", *map(statistics.median, ms.values())], ["MiB a replica", *mib.values()]],
        )
        if name == fashion:
            common.target("Fashion-MNIST, gloo / default", ratio(ms, "gloo", "shm"), least=2)
            common.target("Fashion-MNIST, gloo / ps", ratio(ms, "gloo", "ps"), least=2.5)
        common.target(f"{name}, gloo / the slower of shm and ps", least_gain(ms), least=1)
        common.target(f"{name}, gloo / plain DDP", ratio(ms, "gloo", "plain DDP"), most=1.05)
    ms, _ = contest(*work[fashion], list(OURS), rounds=3, num_workers=4)
    common.target("4 replicas, gloo / the slower of shm and ps", least_gain(ms), least=1)
    alone = optimizer_mib(1)
    for count in (2, 4):
        common.target(
            f"Adam's state, {count} workers / 1", optimizer_mib(count) / alone, most=1.01 / count
        )
    common.finish()


if __name__ == "__main__":
    main()

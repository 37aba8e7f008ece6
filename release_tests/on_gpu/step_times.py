"""One replica's step, beside a hand-written loop that takes turns with it in the same process."""

import functools
import statistics
import time

import common
import models
import torch
from torch import nn
from torch.utils.data import TensorDataset

from tests.quick_trainer import begin

BATCH = 128


def resnet(width):
    """With a width of 64, the layout of ResNet-18 for small images."""
    widths = [width, width, 2 * width, 2 * width, 4 * width, 4 * width, 8 * width, 8 * width]
    pairs = zip([width, *widths], widths, strict=False)
    blocks = (models.Block(inputs, outputs, outputs // inputs) for inputs, outputs in pairs)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8 * width, 10)
    return nn.Sequential(nn.Conv2d(3, width, 3, padding=1), *blocks, *head)


def transformer(width):
    layers = (
        nn.TransformerEncoderLayer(6 * width, 6, 24 * width, batch_first=True) for _ in "1234"
    )
    head = nn.AdaptiveAvgPool2d((1, 6 * width)), nn.Flatten(), nn.Linear(6 * width, 10)
    return nn.Sequential(nn.Embedding(1000, 6 * width), *layers, *head)


class Recurrent(nn.Module):
    """cuDNN rebuilds its dropout state after each seed, and so in each step of a trial."""

    def __init__(self, width):
        super().__init__()
        self.lstm = nn.LSTM(16, 4 * width, 2, dropout=0.2, batch_first=True)
        self.head = nn.Linear(4 * width, 10)

    def forward(self, inputs):
        return self.head(self.lstm(inputs)[0][:, -1])


#: Each model by its width, its inputs by their count and side, and the most that its ratio may be.
TASKS = {
    "MLP": (lambda width: models.mlp(784, 4 * width, 10), lambda n, _: torch.randn(n, 784), None),
    "ResNet": (resnet, lambda n, side: torch.randn(n, 3, side, side), 1.02),
    "transformer": (transformer, lambda n, side: torch.randint(1000, (n, 4 * side)), 1.02),
    "LSTM": (Recurrent, lambda n, side: torch.randn(n, side, 16), None),
}


def make_model(config):
    return TASKS[config["task"]][0](config["width"])


def make_data(config):
    count = BATCH * config["steps"]
    inputs = TASKS[config["task"]][1](count, config["side"])
    return TensorDataset(inputs, torch.randint(10, (count,)))


def make_optimizer(model, config):
    return torch.optim.AdamW(model.parameters(), 1e-4)


@functools.lru_cache(1)
def _hand_written(device, **config):
    model = make_model(config).to(device)
    return model, make_optimizer(model, config), make_data(config).tensors


def plain_epoch_s(device, config):
    model, optimizer, (inputs, targets) = _hand_written(device, **config)
    start, total = time.perf_counter(), torch.zeros((), device=device)
    for rows in torch.randperm(len(inputs)).split(BATCH):
        batch = [each.index_select(0, rows) for each in (inputs, targets)]
        images, labels = (each.to(device, non_blocking=True) for each in batch)
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(model(images), labels)).backward()
        optimizer.step()
        total += loss.detach()
    total.item()  # Waits for the device, as a result does.
    return time.perf_counter() - start


def step_times(machine):
    sizes = {"width": 64, "side": 32, "steps": 60}
    sizes, rounds = (sizes, 11) if machine.has_gpu else ({"width": 2, "side": 4, "steps": 2}, 2)
    creators = {"model_creator": make_model, "data_creator": make_data}
    creators |= {"optimizer_creator": make_optimizer, "loss_creator": nn.CrossEntropyLoss}
    rows = []
    with machine.trainer() as run:
        for task in TASKS:
            config = {"task": task, **sizes}
            data = {"batch_size": BATCH, "dataloader_config": {}}
            begin(run, **machine.settings(config=config, **creators, **data))
            plain = functools.partial(plain_epoch_s, machine.device, config)
            # The first round warms up both.
            _, *times = (
                (run.apply_all_workers(plain)[0], run.train()["time_train_s"])
                for _ in range(1 + rounds)
            )
            each_ms = (
                1000 * statistics.median(c) / sizes["steps"] for c in zip(*times, strict=True)
            )
            rows.append([task, *each_ms, statistics.median(ours / its for its, ours in times)])
    common.print_table(["model", "plain, ms", "tune_sgd", "ratio"], rows)
    for task, *_, ratio in rows if machine.has_gpu else ():
        if most := TASKS[task][2]:
            common.target(f"{task}, tune_sgd / plain", ratio, most=most)


ALL = [step_times]

"""A script for torchrun, with dropout, BatchNorm and a loader subprocess."""

import argparse
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float)
args, _ = parser.parse_known_args()
dist.init_process_group("gloo")
torch.manual_seed(0)
data = TensorDataset(inputs := torch.randn(96, 4), inputs[:, :3].argmax(1))
sampler = DistributedSampler(data)
loader = DataLoader(data, 12, sampler=sampler, num_workers=1)
layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 3))
model = nn.parallel.DistributedDataParallel(layers)
optimizer = torch.optim.SGD(model.parameters(), args.lr, momentum=0.9)
for epoch in range(100):
    sampler.set_epoch(epoch)
    for inputs, targets in loader:
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(model(inputs), targets)).backward()
        optimizer.step()
    time.sleep(0.05)
    print(f"loss {loss.item()!r}")

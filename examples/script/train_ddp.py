"""A script for torchrun, which logs to TensorBoard. Sweep it by sweep_ddp.yaml."""

import argparse
import os

import torch
import torch.distributed as dist
from digits import load, make_model
from tensorboardX import SummaryWriter
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--lr", type=float, default=0.1)
    args = parser.parse_args()

    on_gpu = torch.cuda.is_available()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpu else "cpu")
    dist.init_process_group("nccl" if on_gpu else "gloo")
    torch.manual_seed(dist.get_rank())
    train, validation = load("data")
    sampler = DistributedSampler(train)
    loader = DataLoader(train, 32, sampler=sampler)
    model = nn.parallel.DistributedDataParallel(make_model(64).to(device))
    optimizer = torch.optim.SGD(model.parameters(), args.lr, momentum=0.9)
    writer = SummaryWriter("runs") if dist.get_rank() == 0 else None
    for epoch in range(args.epochs):
        sampler.set_epoch(epoch)
        model.train()
        for images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images.to(device)), labels.to(device)).backward()
            optimizer.step()
        if writer:
            images, labels = (each.to(device) for each in validation.tensors)
            with torch.no_grad():
                scores = model.module.eval()(images)
            writer.add_scalar("val/loss", nn.functional.cross_entropy(scores, labels), epoch)
            writer.add_scalar("val/accuracy", scores.argmax(1).eq(labels).float().mean(), epoch)
            torch.save(model.module.state_dict(), "model.pt")
    if writer:
        writer.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""An ordinary training script, which knows nothing of tune_sgd. Sweep it by sweep.yaml."""

import argparse

import torch
from digits import load, make_model
from torch import nn
from torch.utils.data import DataLoader


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="./data")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--loader-workers", type=int, default=0)
    args = parser.parse_args()

    torch.manual_seed(0)
    train, validation = load(args.data)
    loader = DataLoader(train, args.batch_size, shuffle=True, num_workers=args.loader_workers)
    model = make_model(args.width)
    optimizer = torch.optim.Adam(model.parameters(), args.lr)
    for epoch in range(1, args.epochs + 1):
        model.train()
        for images, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            images, labels = validation.tensors
            loss = nn.functional.cross_entropy(model(images), labels)
        print(f"Epoch {epoch}. Average loss: {loss:.6f}")
        torch.save(model.state_dict(), "model.pt")


if __name__ == "__main__":
    main()

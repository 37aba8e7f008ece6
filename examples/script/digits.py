"""The data and the model of the two scripts beside this file."""

import os

import torch
from torch import nn
from torch.utils.data import TensorDataset


def load(folder):
    """Scikit-learn's digits, kept in `folder` as a download would be."""
    path = os.path.join(folder, "digits.pt")
    if not os.path.exists(path):
        from sklearn.datasets import load_digits

        images, labels = load_digits(return_X_y=True)
        os.makedirs(folder, exist_ok=True)
        torch.save(
            (torch.tensor(images / 16).float(), torch.tensor(labels)), f"{path}{os.getpid()}"
        )
        os.replace(f"{path}{os.getpid()}", path)
    images, labels = torch.load(path)
    return TensorDataset(images[400:], labels[400:]), TensorDataset(images[:400], labels[:400])


def make_model(width):
    return nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Dropout(0.1), nn.Linear(width, 10))

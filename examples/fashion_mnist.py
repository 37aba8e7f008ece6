"""Fashion-MNIST (Xiao, Rasul and Vollgraf, Zalando Research; MIT licence) as TensorDatasets."""

import gzip
import os
import shutil
import urllib.request
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import TensorDataset

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
URL = "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion"
FILES = [f"{s}-{k}-ubyte.gz" for s in ("train", "t10k") for k in ("images-idx3", "labels-idx1")]


def locate(folder=None):
    """The user's folder, else Debian's dataset-fashion-mnist, else a download (30 MB)."""
    if folder is not None:
        if missing := [name for name in FILES if not Path(folder, name).is_file()]:
            raise SystemExit(f"{folder} lacks {', '.join(missing)}. They are at {URL}")
        return Path(folder).resolve()
    if DEBIAN_FOLDER.is_dir():
        return DEBIAN_FOLDER
    cache = Path(os.getenv("XDG_CACHE_HOME", Path.home() / ".cache"), "fashion-mnist")
    cache.mkdir(parents=True, exist_ok=True)
    for name in FILES:
        if not (cache / name).exists():
            partial = cache / f"{name}.partial"
            with (
                urllib.request.urlopen(f"{URL}/{name}", timeout=60) as response,
                open(partial, "wb") as file,
            ):
                shutil.copyfileobj(response, file)
            partial.rename(cache / name)
    return cache


def load(folder, split):
    """`split` is "train" or "t10k". An image is 1 x 28 x 28, with mean 0 and deviation 1."""

    def read(kind, header_bytes):
        content = gzip.decompress(Path(folder, f"{split}-{kind}-ubyte.gz").read_bytes())
        return torch.from_numpy(np.frombuffer(content, np.uint8, offset=header_bytes).copy())

    images = read("images-idx3", 16).view(-1, 1, 28, 28).float().sub_(72.9).div_(90.0)
    return TensorDataset(images, read("labels-idx1", 8).long())

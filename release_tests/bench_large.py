"""A replica's peak memory under FSDP beside DDP, and on Parquet files beyond the object store."""

import argparse
import os
import re
import tempfile
import time
from pathlib import Path

import common
import models
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import ray
import torch
from torch import nn
from torch.utils.data import TensorDataset

import tune_sgd
from tests.quick_trainer import QuickTrainer, begin
from tune_sgd import PyTorchTrainer

WIDTH = 2500
STORE_BYTES = 200 << 20


def mebibytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def reset_peak():
    Path("/proc/self/clear_refs").write_text("5")
    return mebibytes("VmRSS")


def large_model(config):
    """100 M parameters."""
    with torch.device("meta"):
        return models.mlp(*[WIDTH] * 17)


def peak_of(strategy, workers, folder):
    """The most that any replica grows over its imports, in MiB, and the seconds of a step."""
    settings = {
        "data_creator": lambda config: TensorDataset(*torch.randn(2, 64, WIDTH)),
        "optimizer_creator": lambda model, config: torch.optim.AdamW(model.parameters()),
        "num_workers": workers,
        "batch_size": 16 * workers,
    }
    idle = settings | {"model_creator": lambda config: nn.Linear(WIDTH, 1)}
    with QuickTrainer(**idle) as trainer:
        imports = trainer.apply_all_workers(reset_peak)
        begin(trainer, **settings, model_creator=large_model, strategy=strategy).train(2)
        step_s = trainer.train(3)["time_train_s"] / 3
        start = time.perf_counter()
        trainer.save(folder / "run.pt")
        save_s = time.perf_counter() - start
        peaks = trainer.apply_all_workers(lambda: mebibytes("VmHWM"))
    return max(np.subtract(peaks, imports)), step_s, save_s


def sharding(folder):
    runs = {(s, n): peak_of(s, n, folder) for n in (2, 4) for s in ("ddp", "fsdp")}
    common.print_table(
        ["strategy", "workers", "peak MiB", "step s", "save s"],
        [[*key, round(peak), *seconds] for key, (peak, *seconds) in runs.items()],
    )
    for workers, most in ((2, 0.6), (4, 0.4)):
        ratio = runs["fsdp", workers][0] / runs["ddp", workers][0]
        common.target(f"peak, fsdp / ddp on {workers}", ratio, most=most)


class Pixels(nn.Linear):
    def forward(self, pixels):
        return super().forward(pixels)


def parquet(folder, files=128, rows=4096, columns=1024):
    """Random floats, which do not compress: 16 MiB a file."""
    generator = np.random.default_rng(0)
    for number in range(files):
        values = generator.standard_normal(rows * columns, dtype=np.float32)
        pixels = pa.FixedSizeListArray.from_arrays(values, columns)
        table = pa.table({"pixels": pixels, "labels": (values[::columns] > 0).astype(np.int64)})
        pq.write_table(table, folder / f"{number}.parquet", use_dictionary=False)
    size = sum(file.stat().st_size for file in folder.glob("*.parquet"))
    tune_sgd.init(num_cpus=3, object_store_memory=STORE_BYTES)
    shuffle = ray.data.FileShuffleConfig(seed=0)
    with PyTorchTrainer(
        lambda config: Pixels(columns, 2),
        lambda config: ray.data.read_parquet(os.fspath(folder), shuffle=shuffle),
        loss_creator=nn.CrossEntropyLoss,
        batch_size=256,
        num_workers=2,
    ) as trainer:
        quarters = []
        for _ in range(4):
            trainer.apply_all_workers(reset_peak)
            result = trainer.train(files * rows // 256 // 4)
            peak = max(trainer.apply_all_workers(lambda: mebibytes("VmHWM")))
            quarters.append([round(peak), round(result["samples_per_s"]), result["train_loss"]])
        assert result["epoch"] == 1
    print(ray._private.internal_api.memory_summary(stats_only=True))
    common.print_table(["peak MiB by quarter of an epoch", "rows/s", "train_loss"], quarters)
    common.require("Parquet / the object store", size / STORE_BYTES, least=10)
    common.target("peak, last quarter / first", quarters[-1][0] / quarters[0][0], most=1.1)


def main():
    parts = {"fsdp": sharding, "parquet": parquet}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    for name in parser.parse_args().only:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))
    common.finish()


if __name__ == "__main__":
    main()

"""200 functions that ASHA stops, inside an epoch and with loader subprocesses, leak nothing."""

import json
import statistics
import tempfile
import threading
from pathlib import Path

import common
import psutil
from ray import tune
from soak_pools import footprint, start_unforked
from torch.utils.data import DataLoader

import tune_sgd
from tests import toys
from tests.function import scripts

TRIALS = 200


def train(config, trial):
    # A leaked run of this width would cost a MiB.
    model = toys.classifier({"width": 10_000})
    options = {"num_workers": 1, "persistent_workers": config["persistent"]}
    loader = DataLoader(toys.points(64, classes=3), 8, shuffle=True, **options)
    model, optimizer, loader = trial.prepare(model, toys.sgd(model, config), loader)
    validation = trial.prepare_eval(DataLoader(toys.points(16, classes=3), 8, **options))
    held = footprint("") | {
        "/Python threads": threading.active_count(),
        "/subprocesses": 1 + len(psutil.Process().children()),
    }
    own = {f"rank {trial.world_rank}{name}": value for name, value in held.items()}
    try:
        for _, batch in trial.steps(loader=loader):
            scripts.one_epoch(model, optimizer, [batch])
            trial.report(**scripts.evaluate(model, validation))
    finally:
        (trial.folder / f"finally {trial.world_rank}").write_text(json.dumps(own))


if __name__ == "__main__":
    start_unforked(cpus=3)
    with tempfile.TemporaryDirectory() as folder:
        analysis = tune.run(
            tune_sgd.as_trainable(train, num_workers=2),
            config={"lr": tune.loguniform(1e-6, 1e-4), "persistent": tune.choice([True, False])},
            scheduler=tune.schedulers.ASHAScheduler(max_t=5),
            metric="val_loss",
            mode="min",
            num_samples=TRIALS,
            reuse_actors=True,
            max_concurrent_trials=1,
            storage_path=folder,
            verbose=0,
        )
        files = [sorted(Path(trial.path).glob("finally *")) for trial in analysis.trials]
        common.require("finally blocks that ran", sum(map(len, files)), least=2 * TRIALS)
        rows = [
            json.loads(first.read_text()) | json.loads(last.read_text()) for first, last in files
        ]
    for key in rows[0]:
        early, late = (
            statistics.median(r[key] for r in part) for part in (rows[20:40], rows[-20:])
        )
        if key.endswith("pid"):
            common.require(f"{key}, values", len({row[key] for row in rows}), most=1)
        else:
            most = 1.03 if key.endswith("MiB") else 1
            common.require(f"{key}, last 20 trials / trials 21 to 40", late / early, most=most)
    common.finish()

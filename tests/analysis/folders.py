"""Experiment folders made without Ray, by the writer that trials use."""

import json
import math

import pyarrow.fs
import torch

from tune_sgd.storage.history_writer import HistoryWriter


class Sweep:
    def __init__(self, path, metric="val_loss"):
        self.path, self.metric, self.states = path, metric, {}
        path.mkdir(parents=True, exist_ok=True)

    def attempt(
        self, trial, config, losses, first=1, restore=None, saves=(), status="TERMINATED", **extra
    ):
        """Returns the folder of each checkpoint, by iteration."""
        folder = self.path / f"trial_{trial}"
        folder.mkdir(exist_ok=True)
        writer = HistoryWriter(pyarrow.fs.LocalFileSystem(), str(folder), trial, config)
        if restore:
            writer.restored_from(restore)
        checkpoints = {}
        for iteration, loss in enumerate(losses, first):
            diverged = loss >= 1e30
            row = {"trial_id": trial, "training_iteration": iteration, "val_loss": loss}
            row |= {"val_accuracy": 0.0 if diverged else math.exp(-loss), "diverged": diverged}
            writer.add_result(
                {"time_train_s": 1.0, "time_setup_s": 0.0, "config": config, **row, **extra}
            )
            if iteration in saves:
                checkpoints[iteration] = (
                    folder / f"checkpoint_{len(list(folder.glob('check*'))):06}"
                )
                checkpoints[iteration].mkdir()
                torch.save({}, checkpoints[iteration] / "checkpoint.pt")
                writer.mark(checkpoints[iteration])
                writer.add_checkpoint(checkpoints[iteration].name, 0.1)
        state = {"trial_id": trial, "status": status, "relative_logdir": folder.name}
        self.states[trial] = json.dumps(state | {"config": config}, default=str)
        return checkpoints

    def fail(self, trial, config, text):
        self.attempt(trial, config, [], status="ERROR")
        (self.path / f"trial_{trial}" / "error.txt").write_text(text)

    def snapshot(self):
        trials = [[state, "{}"] for state in self.states.values()]
        content = {"trial_data": trials, "runner_data": {"_metric": self.metric}}
        (self.path / "experiment_state-2026-01-01_00-00-00.json").write_text(json.dumps(content))
        return self.path

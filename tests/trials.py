"""Trials of any runner on a warm pool of plain processes, as a coordinator drives them."""

import dataclasses

import torch

from tests import toys
from tests.quick_trainer import processes
from tune_sgd.checkpoint import file as checkpoint
from tune_sgd.pool.pool import Pool
from tune_sgd.pool.session import Session
from tune_sgd.runners.function.settings import FunctionSettings
from tune_sgd.settings.sources import SettingsSource, resolve
from tune_sgd.settings.spec import TrialInfo
from tune_sgd.utils.serialization import Serialized


def spec_of(group, trial=None, **settings):
    source = SettingsSource.from_keywords(group, {"num_workers": 2, "timeout_s": 60, **settings})
    return dataclasses.replace(
        resolve(group, source, default_seed=7), trial=trial or TrialInfo("a")
    )


class Trials:
    """One trial after another. The replicas stay warm while their runner and number do."""

    session = None

    def start(self, spec, saved=None):
        old = self.session and not self.session.is_closed and self.session.spec
        if old and (old.settings.runner, old.pool.num_workers) == (
            spec.settings.runner,
            spec.pool.num_workers,
        ):
            self.session.pool.configure(spec.pool)
            self.session.begin(spec)
        else:
            self.close()
            self.session = Session(Pool(processes.ProcessLauncher(spec.pool), spec), spec)
        if saved:
            self.session.load(saved)
        return self

    def of(self, train, workers=2, saved=None, settings=None, **config):
        """Starts a trial of a function."""
        settings = {"train": train, "num_workers": workers, "config": config, **(settings or {})}
        return self.start(spec_of(FunctionSettings, **settings), saved)

    def rows(self, most=200):
        rows = []
        while len(rows) < most and not (rows and rows[-1].get("done")):
            rows.append(self.session.change(lambda runner: runner.iterate(), fatal=True)[0])
        return rows

    def save(self):
        return self.session.as_bytes()

    def weights(self):
        """Those of the trained models, through a checkpoint."""
        return toys.flat_states(checkpoint.read(self.save())["models"])

    def on_ranks(self, function):
        call = Serialized.of(function, "function")
        replies = self.session.read(lambda runner: runner.call_function(call))
        return [Serialized("", reply).load() for reply in replies]

    def close(self):
        if self.session:
            self.session.close()


def assert_resumed_equals_unbroken(trials, spec):
    """Restores after every result. Returns the rows."""

    def timeless(rows):
        return [
            repr(sorted((k, v) for k, v in row.items() if "time" not in k and "per_s" not in k))
            for row in rows
        ]

    unbroken = trials.start(spec).rows()
    weights, rows = trials.weights(), trials.start(spec).rows(1)
    while not rows[-1]["done"]:
        rows += trials.start(spec, trials.save()).rows(1)
    assert len(rows) > 1
    assert timeless(rows) == timeless(unbroken)
    assert torch.equal(trials.weights(), weights)
    return rows

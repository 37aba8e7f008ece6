"""The parts of `sweep` that need no running Ray."""

import io
import subprocess
import sys
import types

import pytest
from omegaconf import OmegaConf

from tune_sgd.storage import ledger
from tune_sgd.sweeps.progress import Progress
from tune_sgd.trial.checksums import checksum

MODULE = """
import functools
from torch import nn
ARGS = {"width": 8, "num_samples": 4}
LOSS = nn.CrossEntropyLoss(label_smoothing=0.1)
class Net:
    kinds = {"a", "b", "c"}
    @staticmethod
    def forward():
        return helper() + 1
@functools.cache
def helper():
    return ARGS["width"]
def unused():
    return 5
"""


def checksum_of(text, monkeypatch):
    monkeypatch.setitem(sys.modules, "mine", mine := types.ModuleType("mine"))
    exec(text, vars(mine))
    return checksum(eval("lambda config: (mine.Net(), mine.LOSS)", vars(mine) | {"mine": mine}))


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("class Net:", "\n# A comment.\nclass Net:", True),
        ("return 5", "return 6", True),
        ('"num_samples": 4', '"num_samples": 9', True),
        ('"width": 8', '"width": 9', False),
        ("helper() + 1", "helper() - 1", False),
        ('"c"', '"d"', False),
        ("0.1", "0.3", False),
    ],
)
def test_a_checksum_follows_only_what_the_code_uses(monkeypatch, old, new, is_same):
    first, second = (checksum_of(text, monkeypatch) for text in (MODULE, MODULE.replace(old, new)))
    assert (first == second) == is_same


def test_a_checksum_ends_on_cyclic_data_and_takes_odd_objects():
    class Attributes(dict):
        __getattr__ = dict.__getitem__

    graph, options = [{} for _ in range(50)], Attributes(width=1)
    for node in graph:
        node.update(enumerate(graph))
    before = checksum(lambda: (graph, options.width))
    options["width"] = 2
    assert checksum(lambda: (graph, options.width)) != before
    assert checksum(OmegaConf.create({"path": "???"}))


def test_a_checksum_is_the_same_in_another_process():
    script = """from tune_sgd.trial.checksums import checksum
KINDS = {"a", "b", "c", "d"}
print(checksum(lambda kind: kind in {"e", "f", "g"} or (KINDS, object())))"""
    first, second = (subprocess.check_output([sys.executable, "-c", script]) for _ in range(2))
    assert first == second


def test_a_terminal_gets_one_bar(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    progress = Progress(total=4, done=1, metric="val_loss", is_shown=True)
    progress.show_best(0.25)
    progress.show_end(ledger.TrialRecord("a", {}, "", end="done"))
    progress.close()
    assert terminal.getvalue().count("\n") == 1
    last = terminal.getvalue().rpartition("\r")[2]
    assert last.startswith("2/4 trials |")
    assert last.rstrip().endswith("left, best val_loss 0.25")


@pytest.mark.parametrize("at_once", [1, 4])
def test_the_first_estimate_leaves_the_start_up_out(monkeypatch, capsys, at_once):
    """12 trials of 5 iterations of 1 s each, after a start-up of 100 s."""
    clock = types.SimpleNamespace(now=0)
    monkeypatch.setattr("tune_sgd.sweeps.progress.time.monotonic", lambda: clock.now)
    progress = Progress(total=12, done=0, metric="val_loss", is_shown=True)
    for clock.now in range(101, 106):
        for trial in range(at_once):
            progress.add_iteration(str(trial), seconds=1)
    progress.show_end(ledger.TrialRecord("0", {}, "", end="done"))
    assert capsys.readouterr().err.endswith(f"00:{12 // at_once * 5 - 5} left\n")


def test_the_estimate_is_an_upper_bound_until_a_trial_is_stopped(capsys):
    progress = Progress(total=4, done=0, metric="val_loss", is_shown=True, may_stop_early=True)
    for end in ("limit", "stopped", "limit"):
        progress.add_iteration("a", seconds=1)
        progress.show_end(ledger.TrialRecord("a", {}, "", end=end))
    assert ["up to" in line for line in capsys.readouterr().err.splitlines()] == [
        True,
        False,
        False,
    ]


def test_a_trainer_points_out_the_settings_in_a_trials_config(trainer, recwarn):
    best = {"lr": 0.1, "batch_size": 4, "max_grad_norm": 0.5}
    trainer(0, config=best, max_grad_norm=0.5)
    assert not [each for each in recwarn if "keywords" in str(each.message)]
    with pytest.warns(UserWarning, match=r"\['max_grad_norm'\] in config .* keywords"):
        trainer(0, config=best)

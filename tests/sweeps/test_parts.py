"""The parts of `sweep` that need no running Ray."""

import io
import sys
import types

import pytest

from tune_sgd.storage import ledger
from tune_sgd.sweeps.progress import Progress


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

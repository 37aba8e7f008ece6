"""The parts of `sweep` that need no running Ray."""

import io
import subprocess
import sys

import pytest

from tests.conftest import ROOT
from tune_sgd import TuneSGDError, ledger
from tune_sgd.sweeps.progress import Progress
from tune_sgd.sweeps.store import Store

SCRIPT = """
from tune_sgd.trial.checksums import checksum
ARGS = {"width": 8, "num_samples": 4}
class Net:
    kinds = {"a", "b", "c"}
    def forward(self):
        return helper() + 1
def helper():
    return ARGS["width"]
def unused():
    return 5
print(checksum(lambda config: Net()))
"""


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("class Net:", "\n# A comment.\nclass Net:", True),
        ("return 5", "return 6", True),
        ('"num_samples": 4', '"num_samples": 9', True),
        ('"width": 8', '"width": 9', False),
        ("helper() + 1", "helper() - 1", False),
        ('"c"', '"d"', False),
    ],
)
def test_a_checksum_follows_only_what_the_code_uses(old, new, is_same):
    first, second = (
        subprocess.check_output([sys.executable, "-c", script], cwd=ROOT)
        for script in (SCRIPT, SCRIPT.replace(old, new))
    )
    assert (first == second) == is_same


@pytest.fixture
def lines(tmp_path):
    store = Store(tmp_path)
    store.add("sweep", format=1, about={})
    for name in "ab":
        store.add("trial", id=name, config={}, pickled="")
    return (tmp_path / ledger.FILE).read_bytes()


@pytest.mark.parametrize(
    "changed",
    [
        lambda lines: lines + b'{"event": "tri',
        lambda lines: lines.rstrip(),
        lambda lines: b"\xef\xbb\xbf" + lines.replace(b"\n", b"\r\n") + b"\r\n",
    ],
)
def test_a_ledger_that_was_cut_or_saved_by_an_editor_goes_on(tmp_path, lines, changed):
    (tmp_path / ledger.FILE).write_bytes(changed(lines))
    Store(tmp_path).add("ended", id="b", end="done")
    assert {k: v.end for k, v in Store(tmp_path).ledger.trials.items()} == {"a": None, "b": "done"}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [(b'"id": "a"', b"\0", "Line 2 .* is damaged"), (b'"format": 1', b'"format": 2', "Upgrade")],
)
def test_a_ledger_that_cannot_be_read_is_refused(tmp_path, lines, old, new, message):
    (tmp_path / ledger.FILE).write_bytes(lines.replace(old, new))
    with pytest.raises(TuneSGDError, match=message):
        Store(tmp_path)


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


def test_a_trainer_points_out_the_settings_in_a_trials_config(trainer, recwarn):
    best = {"lr": 0.1, "batch_size": 4, "max_grad_norm": 0.5}
    trainer(0, config=best, max_grad_norm=0.5)
    assert not [each for each in recwarn if "keywords" in str(each.message)]
    with pytest.warns(UserWarning, match=r"\['max_grad_norm'\] in config .* keywords"):
        trainer(0, config=best)

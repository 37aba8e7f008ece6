"""Ledger files that a kill, an editor or a newer version has left."""

import pytest

from tune_sgd import TuneSGDError
from tune_sgd.storage import ledger
from tune_sgd.storage.store import Store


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
    [(b'"id": "a"', b"\0", "Line 2 .* is damaged"), (b'"format": 1', b'"format": 99', "Upgrade")],
)
def test_a_ledger_that_cannot_be_read_is_refused(tmp_path, lines, old, new, message):
    (tmp_path / ledger.FILE).write_bytes(lines.replace(old, new))
    with pytest.raises(TuneSGDError, match=message):
        Store(tmp_path)

"""The resume guard sees what can change a result, and nothing else."""

import ast
import linecache
import os
import subprocess
import sys
import time
import types

import numpy as np
import pandas as pd
import pytest
import torch
from omegaconf import OmegaConf

from tests.conftest import ROOT
from tune_sgd.trial.checksums import checksum, differ

SCRIPT = '''
import argparse, dataclasses, functools, logging, threading, time
import numpy as np, pandas as pd, torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
ARGS = {"width": 8, "num_samples": 4}
OPTIONS = argparse.Namespace(depth=2, budget=40)
SPREAD = {"bias": True, "kernel": 3}
LOSS = nn.CrossEntropyLoss(label_smoothing=0.1)
X = np.arange(12.0).reshape(3, 4)
LOADER = DataLoader(TensorDataset(torch.full((5, 2), 7.5)), batch_size=16)
FRAME = pd.DataFrame({"text": ["yes", "no"], "label": [11, 12]})
WORDS = {"<pad>": 0, "items": 1, "cat": 22}
torch.manual_seed(123)
BACKBONE = nn.Sequential(nn.Linear(2, 2), nn.Dropout(0.25))
START, LOG, LOCK = time.time(), logging.getLogger(str(time.time_ns())), threading.Lock()
CACHE, SEEN, STATS, CALLS, LAZY = {}, [], {"calls": 0}, 0, None
sizes = [31]
class Settings:
    epochs = 17
    trials = 18
@dataclasses.dataclass
class Shape:
    rows: int = 41
class Meter:
    def __init__(self):
        self.total, self.name = 0, str(time.time_ns())
    def update(self, value):
        self.total += value
class Rows:
    def __init__(self, values):
        self.values, self.cache = values, {}
    def __getitem__(self, index):
        self.cache[index] = self.values[index]
        return self.cache[index]
METER, ROWS = Meter(), Rows([51, 52])
class Net:
    kinds = {"a", "b", "c"}
    def __init__(self, options):
        self.sizes = [options.depth] * Settings.epochs
    @staticmethod
    def forward():
        """The output."""
        result = helper() + 1
        return result if result else max(result, 0)
@functools.cache
def helper(scale=1.5):
    return ARGS["width"] * scale
def unused():
    return 5
def remember(key, value, memo={}):
    global CALLS, LAZY, LATE
    CALLS += 1
    LAZY = LATE = LAZY or X
    CACHE[key] = value
    memo[key] = value
    STATS["calls"] += 1
    SEEN.append(key)
    METER.update(value)
    OPTIONS.lr = remember.last = value
def make(offset):
    count = 0
    @torch.no_grad()
    def train(log, factor):
        nonlocal count
        count += 1
        log.append(count)
        with LOCK:
            LOG.info("%s %s", time.time() - START, len(SEEN) + len(CACHE))
        remember("key", ROWS[0])
        parts = X.sum() + offset.add(1), FRAME.drop(columns="label"), list(WORDS.items()), Shape()
        return Net(OPTIONS).forward(), LOSS, LOADER, BACKBONE, dict(**SPREAD), SPREAD["bias"], parts
    return train
first, second = lambda: 61, lambda: 62
TRAIN = functools.partial(make(torch.tensor([71])), [], factor=0.5), second
'''
SAME = [
    ("class Net:", "\n# A comment.\nclass Net:"),
    ("The output.", "What comes out."),
    ('        """The output."""\n', ""),
    ("def helper(scale=1.5):", 'def helper(scale: float = 1.5) -> float:\n    """Helps."""'),
    ("class Meter:", 'class Meter:\n    """Adds up."""'),
    ("helper() + 1", "(\n helper()\n + 1\n)"),
    ("return 5", "return 6"),
    ('"num_samples": 4', '"num_samples": 9'),
    ("budget=40", "budget=80"),
    ("trials = 18", "trials = 19"),
    ("[31]", "[32]"),
    ("lambda: 61", "lambda: 63"),
    ('"a", "b", "c"', '"c", "a", "b"'),
]
CHANGED = [
    ('"width": 8', '"width": 9'),
    ("depth=2", "depth=3"),
    ('"kernel": 3', '"kernel": 5'),
    ("epochs = 17", "epochs = 16"),
    ("helper() + 1", "helper() - 1"),
    ("helper() + 1", "1 + helper()"),
    ("max(result, 0)", "max(result, False)"),
    ("scale=1.5", "scale=2.5"),
    ("= 41", "= 42"),
    ("factor=0.5", "factor=0.6"),
    ("lambda: 62", "lambda: 63"),
    ('"c"', '"d"'),
    ("0.1", "0.3"),
    ("arange(12.0)", "arange(1.0, 13.0)"),
    ("reshape(3, 4)", "reshape(4, 3)"),
    ("7.5", "8.5"),
    ("batch_size=16", "batch_size=32"),
    ('"yes"', '"maybe"'),
    ("22", "23"),
    ("seed(123)", "seed(124)"),
    ("0.25", "0.35"),
    ("51", "53"),
    ("71", "72"),
    ("total += value", "total -= value"),
]


@pytest.fixture(params=["file", "notebook", "no source"])
def load(request, tmp_path, monkeypatch):
    """Runs a script as a module, and returns that."""

    def run(text):
        name = str(tmp_path / f"script_{time.time_ns()}.py")
        if request.param == "file":
            (tmp_path / name).write_text(text)
        elif request.param == "notebook":
            monkeypatch.setitem(linecache.cache, name, (0, None, text.splitlines(True), name))
        monkeypatch.setitem(sys.modules, "mine", mine := types.ModuleType("mine"))
        # A notebook compiles each statement alone.
        tree = ast.parse(text)
        for body in [[each] for each in tree.body] if request.param == "notebook" else [tree.body]:
            exec(compile(ast.Module(body, []), name, "exec"), vars(mine))
        return mine

    run.has_source = request.param != "no source"
    return run


@pytest.mark.parametrize(("old", "new"), SAME + CHANGED)
def test_only_what_can_change_a_result_is_a_change(load, old, new):
    assert old in SCRIPT
    before, after = (checksum(load(text).TRAIN) for text in (SCRIPT, SCRIPT.replace(old, new)))
    assert differ(before, after) == (before != after) == ((old, new) in CHANGED)


def test_what_a_run_mutates_is_no_change(load):
    mine = load(SCRIPT)
    before = checksum(mine.TRAIN)
    mine.TRAIN[0]()
    assert (mine.CALLS, mine.SEEN, mine.METER.total) == (1, ["key"], 51)
    assert checksum(mine.TRAIN) == before


def test_a_module_counts_for_what_is_used_of_it(load):
    def of(text):
        return checksum(eval("lambda: mine.helper()", {"mine": load(text)}))

    assert of(SCRIPT) == of(SCRIPT.replace("71", "72")) != of(SCRIPT.replace("1.5", "2.5"))


def test_bytecode_is_used_only_without_source_and_compared_only_under_one_python(load):
    before = checksum(load(SCRIPT).TRAIN)
    assert before.endswith(sys.implementation.cache_tag) != load.has_source
    elsewhere = f"{before[:8]}-00000000-cpython-399"
    assert not differ(elsewhere, before)
    assert differ(elsewhere, checksum(load(SCRIPT.replace("71", "72")).TRAIN))


def test_a_local_variable_may_be_renamed():
    def old(x):
        total = x + 1
        return total

    def new(x):
        result = x + 1
        return result

    assert checksum(old) == checksum(new)


def test_a_file_that_was_edited_after_its_import_does_not_speak_for_the_code(tmp_path):
    def imported(name, text, then):
        (tmp_path / name).write_text(text)
        code = compile(text, str(tmp_path / name), "eval")
        (tmp_path / name).write_text(then)
        return checksum(eval(code, {}))

    assert differ(
        imported("a.py", "lambda: 1", "lambda: 3"), imported("b.py", "lambda: 2", "lambda: 3")
    )


@pytest.mark.parametrize("seed", ["1", "2"])
def test_the_checksums_are_those_of_every_process_and_python(seed):
    """Python 3.11 to 3.14 give these. Other values would keep stored sweeps from resuming."""
    command = [sys.executable, "-m", "tests.sweeps.known_code"]
    printed = subprocess.check_output(command, cwd=ROOT, env=os.environ | {"PYTHONHASHSEED": seed})
    assert ast.literal_eval(printed.decode()) == {
        "closure": "bca818f0-be5580b2",
        "class": "6cbe1bd7-f6c5324d",
        "instances": "fc897d6b-68d769dd",
        "partial": "6f906f5f-6680d6d7",
        "lambdas": "dad6242c-4d1366c2",
    }


def test_sets_of_objects_have_one_order():
    script = """from tune_sgd.trial.checksums import checksum
KINDS = {"a", "b", frozenset("xyz"), lambda: 1, lambda: 2, lambda: 3, int, float}
TABLE = {kind: 1 for kind in KINDS}
print(checksum(lambda kind: kind in {"e", "f", "g"} or (KINDS, TABLE, object())))"""
    assert len({subprocess.check_output([sys.executable, "-c", script]) for _ in range(3)}) == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda n: torch.tensor([n], dtype=torch.bfloat16),
        lambda n: torch.tensor(float(n), requires_grad=True),
        lambda n: torch.eye(3).mul(n).to_sparse(),
        lambda n: torch.empty(n, device="meta"),
        lambda n: np.full((4, 4), n).T[::2],
        lambda n: np.array([{"n": n}, None]),
        lambda n: np.array([n], "datetime64[D]"),
        lambda n: np.float32(n),
        lambda n: pd.Series([str(n)], dtype="category"),
        lambda n: [torch.float16, torch.float32, torch.bfloat16][n],
        lambda n: [*range(50_000), n],
        lambda n: {str(key): key != n for key in range(50_000)},
        lambda n: OmegaConf.create({"net": {"width": n}}),
        lambda n: range(n),
    ],
)
def test_each_kind_of_data_counts_by_its_content(make):
    assert checksum(make(1)) == checksum(make(1)) != checksum(make(2))


def test_one_element_of_a_large_array_counts():
    data = np.zeros(20_000_000, np.float32)
    before = checksum(lambda: data)
    data[-7] = 1
    assert checksum(lambda: data) != before


def test_of_a_huge_array_only_a_sample_is_read():
    """Reading all of these 8 TB would take hours."""
    one, two = (np.broadcast_to(np.full(1000, n), (10**9, 1000)) for n in (1, 2))
    assert checksum(one) != checksum(two)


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


def test_of_a_releases_checksums_only_those_of_plain_values_are_compared():
    """The release gave 32 the first, and some function the second."""
    assert not differ("7d65264f", checksum(32))
    assert differ("7d65264f", checksum(64))
    assert not differ("9a6c9fc7", checksum(lambda: 1))

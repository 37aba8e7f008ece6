"""A warm pool of plain processes for each worker count, since a server takes seconds to start."""

import itertools
import textwrap

import pytest

from tests.trials import Trials, spec_of
from tune_sgd.script.settings import FAILURE, ScriptSettings
from tune_sgd.settings.spec import TrialInfo


class Scripts:
    def __init__(self, trials, workers, folder):
        self.trials, self.workers = trials, workers
        self.working = folder / "user" / "project"
        self.working.mkdir(parents=True)
        self._folders = (self.working / "results" / "sweep" / str(n) for n in itertools.count())

    def start(self, source=None, config=None, metric="loss", saved=None, **settings):
        if source is not None:
            (self.working / "train.py").write_text(textwrap.dedent(source))
        self.folder = next(self._folders)
        info = TrialInfo("a", str(self.folder), {metric: "min"})
        usual = {"program": "train.py", "working_folder": self.working, "num_workers": self.workers}
        self.trials.start(spec_of(ScriptSettings, info, config=config, **usual | settings), saved)
        return self

    def rows(self, most=100):
        rows = []
        while len(rows) < most and not (rows and (rows[-1].get("done") or FAILURE in rows[-1])):
            rows += self.trials.rows(1)
        return [row for row in rows if "tune_sgd_nothing_new" not in row]

    def values(self, key="loss"):
        rows = self.rows()
        assert FAILURE not in rows[-1], rows[-1][FAILURE]
        return [row[key] for row in rows]

    def failure(self):
        return self.rows()[-1][FAILURE]

    def stop(self):
        self.trials.session.pool.call(lambda replica: replica.end_run())


def pool_of(workers, tmp_path_factory):
    trials = Trials()
    Scripts(trials, workers, tmp_path_factory.mktemp("warm")).start("").rows()
    yield trials
    trials.close()


@pytest.fixture(scope="module")
def one_worker(tmp_path_factory):
    yield from pool_of(1, tmp_path_factory)


@pytest.fixture(scope="module")
def two_workers(tmp_path_factory):
    yield from pool_of(2, tmp_path_factory)


@pytest.fixture
def scripts(one_worker, tmp_path):
    return Scripts(one_worker, 1, tmp_path)


@pytest.fixture
def pair(two_workers, tmp_path):
    return Scripts(two_workers, 2, tmp_path)

import pytest

from tests.sweeps.studies import GRID, TRAINABLE
from tune_sgd.storage.store import Store
from tune_sgd.sweeps.adaptive_study import AdaptiveStudy
from tune_sgd.sweeps.arguments import Plan
from tune_sgd.sweeps.study import Study


@pytest.fixture
def call(tmp_path):
    """Each call opens the folder anew, as after a kill."""

    def open_study(space=GRID, trainable=TRAINABLE, **options):
        plan = Plan(trainable, space, "loss", "min", 0, **{"max_iterations": 2} | options)
        return (AdaptiveStudy if plan.is_adaptive else Study)(Store(tmp_path), plan)

    return open_study

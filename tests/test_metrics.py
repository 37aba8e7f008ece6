import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tune_sgd.utils.metrics import Total, merge_loop_results, merge_totals, sentinel_values

REPORTS = st.lists(
    st.tuples(st.floats(-100, 100), st.integers(1, 9), st.integers(0, 3)), min_size=1, max_size=20
)


@given(REPORTS, st.sampled_from(["mean", "sum", "min", "max", "last"]))
def test_a_reduction_does_not_depend_on_which_rank_saw_a_batch(reports, reduction):
    ranks = [{}, {}, {}, {}]
    for batch, (value, samples, rank) in enumerate(reports):
        ranks[rank].setdefault("key", Total(reduction)).add(value, samples, batch)
    values, samples, _ = zip(*reports, strict=True)
    expected = {
        "mean": np.average(values, weights=samples),
        "sum": sum(values),
        "min": min(values),
        "max": max(values),
        "last": values[-1],
    }
    assert merge_totals(ranks) == {"key": pytest.approx(expected[reduction], abs=1e-9)}


def test_loop_results_are_averaged_by_samples():
    ranks = [({"loss": 0.0, "n": 4}, 3), ({"loss": 1.0, "n": 4, "tag": "b"}, 1)]
    ranks.append(({"loss": math.nan, "n": 4, "tag": "c"}, 0))
    merged = merge_loop_results(ranks)
    assert merged == {"loss": 0.25, "n": 4, "tag": "b"}
    assert type(merged["n"]) is int


def test_sentinel_values_are_the_worst_finite_values():
    values = sentinel_values(["train_g_loss", "val_accuracy", "val_f1", "val_other"], {"f1": -1.0})
    assert math.isnan(values.pop("val_other"))
    assert values == {"train_g_loss": 1e30, "val_accuracy": 0.0, "val_f1": -1.0}

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tune_sgd.utils.metrics import (
    Total,
    implied_mode,
    merge_loop_results,
    merge_totals,
    worst_value,
)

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


@pytest.mark.parametrize(
    ("key", "mode", "worst"),
    [
        ("train_g_loss", None, 1e30),
        ("val_perplexity", None, 1e30),
        ("val_accuracy", None, 0),
        ("val_f1", "max", 0),
        ("val_other", None, math.nan),
        ("val_neg_loss", None, math.nan),
        ("val_neg_loss", "max", -1e30),
        ("val_loss", "max", -1e30),
        ("log_accuracy", "max", -1e30),
        ("val_accuracy_drop", "min", 1e30),
        ("val_accuracy", "min", 1e30),
    ],
)
def test_the_worst_value_follows_the_mode_and_then_the_name(key, mode, worst):
    assert worst_value(key, mode) == pytest.approx(worst, nan_ok=True)


@pytest.mark.parametrize(
    ("mode", "names"),
    [
        ("min", "val_loss loss/val eval_wer val_loss_epoch error_rate val_loss/dataloader_idx_0"),
        ("max", "val_acc_top1 f1_macro recall@5 metrics/eval/MulticlassF1Score mean_reward"),
        (None, "loss_improvement accuracy_shortfall neg_loss decrease_in_loss loss_scale epoch"),
    ],
)
def test_a_name_decides_the_mode_only_if_it_ends_in_a_known_metric(mode, names):
    assert {name: implied_mode(name) for name in names.split()} == dict.fromkeys(
        names.split(), mode
    )

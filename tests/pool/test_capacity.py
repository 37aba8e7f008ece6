import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tune_sgd.pool.capacity import shortfall
from tune_sgd.settings.groups import PoolSettings
from tune_sgd.utils.bundles import fits


@given(
    st.lists(st.integers(0, 5), min_size=1, max_size=3),
    st.integers(0, 2),
    st.integers(1, 2),
    st.integers(1, 4),
    st.sampled_from(["PACK", "STRICT_PACK", "STRICT_SPREAD"]),
)
def test_fits_agrees_with_trying_every_placement(cpus, head, worker, count, strategy):
    bundles = [head] * bool(head) + [worker] * count

    def works(homes):
        spread = {"STRICT_PACK": 1, "STRICT_SPREAD": len(homes)}.get(strategy, len(set(homes)))
        loads = [
            sum(b for b, h in zip(bundles, homes, strict=True) if h == n) for n in range(len(cpus))
        ]
        return len(set(homes)) == spread and all(map(int.__le__, loads, cpus))

    expected = any(map(works, itertools.product(range(len(cpus)), repeat=len(bundles))))
    nodes = [{"CPU": amount} for amount in cpus]
    assert fits(nodes, {"CPU": head} if head else {}, {"CPU": worker}, count, strategy) == expected


@pytest.mark.parametrize(
    ("cpus", "settings", "expected"),
    [
        ([5], {"num_workers": 4}, None),
        (
            [4],
            {"num_workers": 4},
            "num_workers=4 needs 5 CPUs (1 coordinator + 4 for workers), but this Ray has 4. "
            "Lower num_workers, or set coordinator_cpus=0.",
        ),
        (
            [3, 3],
            {"resources_per_worker": {"CPU": 4}},
            "num_workers=1 needs {'CPU': 4} for each worker on one machine, placed by PACK, and "
            "this Ray has no such room. Lower resources_per_worker, or give Ray more.",
        ),
    ],
)
def test_a_shortfall_names_only_fixes_that_help(cpus, settings, expected):
    assert shortfall([{"CPU": n} for n in cpus], PoolSettings(**settings), 1) == expected


@pytest.mark.parametrize(
    ("count", "fraction", "fit"), [(3, 0.6, 0), (5, 0.4, 0), (4, 0.4, 1), (20, 0.1, 1)]
)
def test_a_fraction_comes_from_one_gpu(count, fraction, fit):
    pool = PoolSettings(num_workers=count, resources_per_worker={"GPU": fraction})
    fault = shortfall([{"CPU": 32, "GPU": 2}], pool)
    assert fault is None if fit else f"a GPU holds {int(1 / fraction)} of them" in fault

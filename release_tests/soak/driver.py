"""`python -m soak.driver CASE PATH` makes one call of a case's sweep, on a Ray of its own."""

import sys

import ray

from soak.cases import CASES
from tests.conftest import leftovers, wait_until
from tests.worker_server import serving

name, path = sys.argv[1:]
frameworks = {
    "lightning": "tune_sgd.lightning.runner",
    "transformers": "tune_sgd.huggingface.runner",
}
with serving(*(module for key, module in frameworks.items() if key in name)) as (_, options):
    ray.init(address="local", num_cpus=4, include_dashboard=False, **options)
    CASES[name].sweep(path)
    wait_until(lambda: not leftovers())
    assert not leftovers(), leftovers()
    ray.shutdown()

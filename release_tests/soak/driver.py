"""`python -m soak.driver CASE PATH` makes one call of a case's sweep, on a Ray of its own."""

import sys

import tune_sgd
from soak.cases import CASES
from tests.conftest import leftovers, wait_until

name, path = sys.argv[1:]
tune_sgd.init(num_cpus=4)
CASES[name].sweep(path)
wait_until(lambda: not leftovers())
assert not leftovers(), leftovers()

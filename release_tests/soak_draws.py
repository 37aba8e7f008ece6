"""The property test of tests/test_promises.py, for many more draws. It lists every failure."""

import argparse
import os

import common

os.environ["OMP_NUM_THREADS"] = "1"

from hypothesis import HealthCheck, Phase, given, seed, settings

from tests.draws import Checker, draws

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    checker, failures = Checker(), []

    @seed(args.seed)
    @settings(
        max_examples=args.draws,
        phases=[Phase.generate],
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(draws())
    def check(drawn):
        try:
            checker.check(drawn)
        except Exception as error:
            failures.append(drawn)
            print(f"{drawn}\n{type(error).__name__}: {error}\n", flush=True)

    check()
    checker.close()
    print(
        f"{checker.checked} draws were exact, {checker.refused} were refused with the fix, and "
        f"{checker.warned} were warned of."
    )
    common.require("Draws that failed", len(failures), most=0)
    common.finish()

"""Try a sweep's first trial for a moment, and say what is wrong with it."""

import argparse

from tune_sgd.cli import options

add_arguments = options.add_arguments


def main(args: argparse.Namespace) -> int:
    from tune_sgd.cli.plan import plan_of
    from tune_sgd.sweeps.checking import check_for

    trainable, space, keywords = plan_of(options.sweep_of(args))
    findings = check_for(trainable, space, {keywords["metric"]: keywords["mode"]})
    print(findings)
    return int(not findings.ok)

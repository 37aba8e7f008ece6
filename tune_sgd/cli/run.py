"""Sweep a script, from a sweep file or from ranges among its arguments."""

import argparse
from pathlib import Path

from tune_sgd.cli import options

add_arguments = options.add_arguments


def main(args: argparse.Namespace) -> int:
    from tune_sgd.cli.plan import plan_of
    from tune_sgd.script.trainable import ScriptTrainable
    from tune_sgd.sweeps.front import sweep

    trainable, space, keywords = plan_of(options.sweep_of(args))
    experiment = sweep(trainable, space, **keywords)
    metric = keywords["metric"]
    if metric not in experiment.history or experiment.history[metric].isna().all():
        return 1
    if issubclass(trainable, ScriptTrainable):
        print(f"Its files: {experiment.best_folder()}\nIts command: {experiment.best_command()}")
        winner = Path(experiment.best_folder()).name
        ledger = experiment._results.folder.ledger
        if ledger and ledger.trials[winner].end != "done":
            print("It was stopped before the script's end. That command runs all of it.")
    return 0

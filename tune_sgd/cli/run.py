"""Sweep a script, from a sweep file or from ranges among its arguments."""

import argparse
from pathlib import Path

from tune_sgd.cli import options
from tune_sgd.settings.checks import check_count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_arguments(parser)
    about = "then trains the 3 best configs again, each on so many fresh seeds"
    parser.add_argument("--confirm", type=int, metavar="N", help=about)


def main(args: argparse.Namespace) -> int:
    from tune_sgd.cli.plan import plan_of
    from tune_sgd.script.trainable import ScriptTrainable
    from tune_sgd.sweeps.front import sweep

    trainable, space, keywords = plan_of(options.sweep_of(args))
    if args.confirm is not None:
        check_count("--confirm", args.confirm, least=2)
    experiment = sweep(trainable, space, **keywords)
    metric = keywords["metric"]
    if metric not in experiment.history or experiment.history[metric].isna().all():
        return 1
    if args.confirm is not None and not experiment._was_stopped:
        print(experiment.confirm(trainable, seeds=args.confirm).to_string(index=False))
    if issubclass(trainable, ScriptTrainable):
        print(f"Its files: {experiment.best_folder()}\nIts command: {experiment.best_command()}")
        winner = Path(experiment.best_folder()).name
        ledger = experiment._results.folder.ledger
        if ledger and ledger.trials[winner].end != "done":
            print("It was stopped before the script's end. That command runs all of it.")
    return 0

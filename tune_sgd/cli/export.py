"""Write every result of a sweep as CSV or Parquet."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="the experiment's folder or storage URI")
    parser.add_argument("output", type=Path, metavar="FILE", help="ending in .csv or .parquet")


def main(args: argparse.Namespace) -> None:
    from tune_sgd.analysis.experiment import load_experiment
    from tune_sgd.analysis.export import export

    history = load_experiment(args.folder).history
    export(history, args.output)
    print(f"Wrote {len(history)} rows to {args.output}")

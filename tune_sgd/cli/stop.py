"""End a trial, or the whole sweep, after its current iteration."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="the sweep's folder")
    parser.add_argument("trial", nargs="?", metavar="TRIAL", help="its id. Default: the sweep")


def main(args: argparse.Namespace) -> None:
    from tune_sgd.storage import commands

    print(commands.stop(Path(args.folder).expanduser(), args.trial))

"""Show whether a sweep is alive, its budget, its leaders and what runs where."""

import argparse
import json
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="the sweep's folder")
    parser.add_argument("--json", action="store_true", help="print it as JSON")


def main(args: argparse.Namespace) -> None:
    from tune_sgd.analysis.status import status_of

    status = status_of(Path(args.folder).expanduser())
    print(json.dumps(status, indent=2, default=str) if args.json else status)

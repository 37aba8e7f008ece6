"""The tune-sgd command."""

import argparse
import contextlib
import sys
import time
import warnings
from collections.abc import Sequence
from pathlib import Path

from tune_sgd import __version__
from tune_sgd.errors import TuneSGDError

_PRINTED_ROWS = 20
_WATCH_S = 5


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(
                f"tune-sgd: {message}", file=sys.stderr
            )
            args.command(args)
    except TuneSGDError as error:
        print(f"tune-sgd: {error}", file=sys.stderr)
        return 1
    except OSError as error:
        print(f"tune-sgd: {error.strerror or error}: {args.output or args.folder}", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("tune-sgd", description="Study a sweep from its folder.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    report = commands.add_parser("report", help="print the leaderboard and write an HTML page")
    export = commands.add_parser("export", help="write every result as CSV or Parquet")
    for command, run in ((report, _report), (export, _export)):
        command.add_argument("folder", metavar="DIR", help="the experiment's folder or storage URI")
        command.set_defaults(command=run)
    report.add_argument("--metric", help="default: the sweep's own, else val_loss")
    report.add_argument("--mode", choices=["min", "max"], help="default: by the metric's name")
    report.add_argument("--output", type=Path, metavar="FILE", help="default: DIR/report.html")
    report.add_argument("--watch", action="store_true", help="keep the page current until Ctrl-C")
    export.add_argument("output", type=Path, metavar="FILE", help="ending in .csv or .parquet")
    return parser


def _report(args: argparse.Namespace) -> None:
    from tune_sgd.analysis import report
    from tune_sgd.analysis.result_table import ResultTable
    from tune_sgd.storage.folder import Folder

    if args.watch and "://" not in args.folder:
        _wait_for_files(Path(args.folder).expanduser())
    results = ResultTable(Folder(args.folder))
    goal = report.goal_of(results, args.metric, args.mode)
    table = report.leaderboard(results, goal)
    print(table.head(_PRINTED_ROWS).to_string(index=False))
    if len(table) > _PRINTED_ROWS:
        print(f"and {len(table) - _PRINTED_ROWS} more trials")
    if hint := report.hint(results):
        print(hint)
    folder = results.folder.path_of()
    args.output = args.output or report.path_in(folder if isinstance(folder, Path) else Path())
    report.write(results, goal, args.output, _WATCH_S if args.watch else None)
    print(f"Report: {args.output}", flush=True)
    if not args.watch:
        return
    with contextlib.suppress(KeyboardInterrupt):
        while True:
            time.sleep(_WATCH_S)
            before = results
            results = ResultTable(Folder(args.folder))
            if not results.trials.equals(before.trials):
                goal = report.goal_of(results, args.metric, args.mode)
                report.write(results, goal, args.output, _WATCH_S)
                print(
                    f"Updated: {len(results.trials)} trials, {len(results.rows)} results",
                    flush=True,
                )
    # A page that nothing updates should stop reloading.
    report.write(results, goal, args.output)


def _wait_for_files(folder: Path) -> None:
    if not folder.exists():
        print(f"Waiting for a sweep to start in {folder}.", flush=True)
        while not any(folder.glob("*.json*")):
            time.sleep(_WATCH_S)


def _export(args: argparse.Namespace) -> None:
    from tune_sgd.analysis.experiment import load_experiment
    from tune_sgd.analysis.export import export

    history = load_experiment(args.folder).history
    export(history, args.output)
    print(f"Wrote {len(history)} rows to {args.output}")


if __name__ == "__main__":
    sys.exit(main())

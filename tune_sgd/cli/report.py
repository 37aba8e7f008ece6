"""Print a sweep's leaderboard, and write an HTML page."""

import argparse
import contextlib
import time
from pathlib import Path

_PRINTED_ROWS = 20
_WATCH_S = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="the experiment's folder or storage URI")
    parser.add_argument("--metric", help="default: the sweep's own, else val_loss")
    parser.add_argument("--mode", choices=["min", "max"], help="default: by the metric's name")
    parser.add_argument("--output", type=Path, metavar="FILE", help="default: DIR/report.html")
    parser.add_argument("--watch", action="store_true", help="keep the page current until Ctrl-C")


def main(args: argparse.Namespace) -> None:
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

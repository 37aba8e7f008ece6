"""What a sweep says and writes as it ends."""

import sys

from tune_sgd.analysis import report
from tune_sgd.analysis.experiment import Experiment
from tune_sgd.errors import TuneSGDError
from tune_sgd.sweeps.study import Study


def finish(
    experiment: Experiment, study: Study, has_run: bool, first_error: BaseException | None
) -> None:
    """Writes the report and prints the winner. Raises if every trial has failed."""
    results = experiment._results
    experiment._was_stopped = study.is_told_to_stop
    path = report.path_in(study.path)
    goal = report.goal_of(results, None, None)
    trials = list(study.ledger.trials.values())
    if has_run or not path.exists():
        report.write(results, goal, path)
    if trials and all(trial.end == "failed" for trial in trials):
        raise first_error or TuneSGDError(
            f"Every trial in {study.path} has failed. To retry them, pass force_resume=True. The "
            f"first error was {trials[0].error}"
        )
    if study.is_told_to_stop:
        print("The sweep was told to stop. Run it again to go on.", file=sys.stderr)
    elif not has_run:
        print(
            f"{study.path} already holds this sweep, so nothing was trained. To extend it, raise "
            "its count of trials, its budget or its iterations.",
            file=sys.stderr,
        )
    lacking = "a finite score" if len(results.rows) else "a result yet"
    print(report.winner(results, goal) if goal else f"No trial has {lacking}.")
    if any(trial.end is None for trial in trials):
        print("Some trials are not finished. Run it again to go on with them.")
    if failed := sum(trial.end == "failed" for trial in trials):
        fix = "force_resume=True (--force-resume) retries them."
        short = sum(trial.ran_out_of_memory for trial in trials)
        cause = f", {short} of them for lack of memory" * bool(short)
        print(f"{failed} of {len(trials)} trials failed{cause}. {fix}")
    print(f"Report: {path}", flush=True)

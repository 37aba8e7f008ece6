"""Running a study's trials through `tune.run`."""

import contextlib
import importlib
import logging
import math
import os
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import FIFOScheduler, ResourceChangingScheduler

from tune_sgd.analysis.experiment import load_experiment
from tune_sgd.errors import SettingsError
from tune_sgd.patches.tune.interrupts import ending_cleanly
from tune_sgd.patches.tune.searches import searched_in
from tune_sgd.pool.start_ray import init
from tune_sgd.storage.heartbeat import Heartbeat
from tune_sgd.sweeps.adaptive_study import AdaptiveStudy
from tune_sgd.sweeps.arguments import unknown_metric
from tune_sgd.sweeps.budget_progress import BudgetProgress
from tune_sgd.sweeps.defaults import with_defaults
from tune_sgd.sweeps.progress import Progress
from tune_sgd.sweeps.queue import TrialQueue
from tune_sgd.sweeps.recorder import Limit, Recorder
from tune_sgd.sweeps.study import Study
from tune_sgd.sweeps.tracker_callbacks import keep_runs_whole
from tune_sgd.trial.loggers import loggers
from tune_sgd.utils.metrics import NO_METRIC
from tune_sgd.utils.wrapping import wrapped

#: What Tune logs that the sweep says in its own words, or that is not true of it.
_TUNES_NOTES = (
    "Trials did not complete",
    "Wrote the latest",
    "Experiment has been interrupted",
    "Failed to fetch metrics",
    "Reached timeout of",
)
_TUNES_LOGGERS = ("ray", "ray.tune.tune", "ray.tune.analysis.experiment_analysis")
#: Without these, Tune prints every trial's traceback and a banner, even at `verbose=0`.
_QUIET = {"TUNE_PRINT_ALL_TRIAL_ERRORS": "0", "RAY_AIR_NEW_OUTPUT": "0"}


def run(
    study: Study,
    callbacks: Sequence[tune.Callback],
    time_budget_s: float | None,
    max_failures: int,
    shows_progress: bool,
) -> BaseException | None:
    """Returns the first trial's error, if one has failed."""
    with contextlib.ExitStack() as stack:
        heartbeat = stack.enter_context(contextlib.closing(Heartbeat(study.path)))
        _start_ray()
        bar = stack.enter_context(
            contextlib.closing(_progress(study, time_budget_s, shows_progress))
        )
        bar.show_best(study.retention.best)
        queue = TrialQueue(study)
        recorder = Recorder(study, queue.live, bar, heartbeat)
        scheduler = study.plan.scheduler or FIFOScheduler()
        stack.enter_context(wrapped(scheduler, "choose_trial_to_run", queue.choose_trial))
        for callback in callbacks:
            keep_runs_whole(callback, study.ledger.id, stack)
        _run(
            study,
            recorder,
            scheduler=scheduler,
            search_alg=queue,
            stop=Limit(study, queue.live),
            callbacks=[recorder, *loggers(), *callbacks],
            time_budget_s=time_budget_s,
            max_failures=max_failures,
        )
    return recorder.first_error


def _progress(study: Study, time_budget_s: float | None, is_shown: bool) -> Progress:
    plan = study.plan
    if isinstance(study, AdaptiveStudy) and (plan.budget or not plan.max_trials):
        return BudgetProgress(study, time_budget_s, is_shown)
    return Progress(study.total, study.done, plan.metric, is_shown, plan.scheduler is not None)


def _run(study: Study, recorder: Recorder, **options: Any) -> None:
    """Calls `tune.run`, and says in the sweep's own words why it has ended too soon."""
    plan = study.plan
    is_resumed = study.ledger.has_results and not plan.force_resume
    searched = searched_in(plan.space, plan.scheduler)
    trials = math.inf if plan.is_adaptive else study.total
    run_key = plan.trainable._announce(searched._replace(trials=trials, is_resumed=is_resumed))
    bound = with_defaults(
        plan.trainable,
        plan.scheduler,
        plan.metric,
        plan.mode,
        plan.max_iterations,
        plan.force_resume,
        run_key,
        study.ledger.id,
    )
    deadline = time.monotonic() + (options["time_budget_s"] or math.inf)
    try:
        with _quiet_tune(), ending_cleanly():
            tune.run(
                bound,
                name=study.path.name,
                storage_path=str(study.path.parent),
                reuse_actors=not isinstance(plan.scheduler, ResourceChangingScheduler),
                raise_on_failed_trial=False,
                verbose=0,
                **options,
            )
    except tune.TuneError as error:
        if recorder.refusal is not None:
            raise recorder.refusal from None
        if recorder.lacks_metric and NO_METRIC in str(recorder.first_error):
            raise recorder.first_error or error from None
        if recorder.lacks_metric or f"specified metric(s) `{plan.metric}`" in str(error):
            known = load_experiment(study.path)._results.metric_names()
            raise unknown_metric(plan.metric, known) from None
        raise
    if study.was_interrupted and time.monotonic() < deadline:
        done = (
            f"{study.search.spent} iterations"
            if isinstance(study, AdaptiveStudy)
            else f"{study.done} trials"
        )
        print(f"Interrupted after {done}. The same call goes on.", file=sys.stderr)
        # Tune returns from a Ctrl-C as if all were done.
        raise KeyboardInterrupt


def _start_ray() -> None:
    was_running = ray.is_initialized()
    init()
    if ray.util.client.ray.is_connected():
        raise SettingsError(
            "sweep cannot run through Ray Client (a ray:// address), since it keeps its folder "
            "from this process. Run the script on the cluster, as with `ray job submit`."
        )
    if not was_running:
        # The workers are still importing torch, so the report's imports cost no time now.
        importlib.import_module("tune_sgd.analysis.plots")


@contextlib.contextmanager
def _quiet_tune() -> Iterator[None]:
    def is_kept(record: logging.LogRecord) -> bool:
        return not str(record.msg).startswith(_TUNES_NOTES)

    for name in _TUNES_LOGGERS:
        logging.getLogger(name).addFilter(is_kept)
    added = {name: value for name, value in _QUIET.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in _TUNES_LOGGERS:
            logging.getLogger(name).removeFilter(is_kept)
        for name in added:
            os.environ.pop(name, None)

"""`sweep`."""

import contextlib
import importlib
import logging
import os
import secrets
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import ray
from ray import tune
from ray.tune.schedulers import ResourceChangingScheduler
from ray.tune.search import BasicVariantGenerator

from tune_sgd.analysis.experiment import Experiment, load_experiment
from tune_sgd.errors import SettingsError
from tune_sgd.patches.tune.interrupts import ending_cleanly
from tune_sgd.pool.local_ray.start import init
from tune_sgd.runners.function.settings import NO_METRIC
from tune_sgd.settings import checks
from tune_sgd.storage import ledger
from tune_sgd.sweeps import arguments, ending, identity
from tune_sgd.sweeps.configs import Configs, GeneratedConfigs, SearchedConfigs
from tune_sgd.sweeps.defaults import with_defaults
from tune_sgd.sweeps.progress import Progress
from tune_sgd.sweeps.queue import TrialQueue, lacks_trials
from tune_sgd.sweeps.recorder import Limit, Recorder
from tune_sgd.sweeps.resuming import unfinished_trials
from tune_sgd.sweeps.retention import Retention
from tune_sgd.sweeps.store import Store, config_of, opened
from tune_sgd.trial.loggers import loggers

#: What Tune logs that the sweep says in its own words, or that is not true of it.
_TUNES_NOTES = (
    "Trials did not complete",
    "Wrote the latest",
    "Experiment has been interrupted",
    "Failed to fetch metrics",
)
_TUNES_LOGGERS = ("ray.tune.tune", "ray.tune.analysis.experiment_analysis")
#: Without these, Tune prints every trial's traceback and a banner, even at `verbose=0`.
_QUIET = {"TUNE_PRINT_ALL_TRIAL_ERRORS": "0", "RAY_AIR_NEW_OUTPUT": "0"}


def sweep(
    trainable: Any,
    space: Mapping[str, Any] | None = None,
    *,
    path: str | os.PathLike[str],
    metric: str,
    mode: str | None = None,
    num_samples: int = 1,
    max_iterations: int | None = None,
    scheduler: Any = None,
    search: Any = None,
    keep: int | Literal["auto"] | None = "auto",
    callbacks: Sequence[Any] = (),
    max_concurrent_trials: int | None = None,
    time_budget_s: float | None = None,
    max_failures: int = 0,
    seed: int | None = None,
    progress: bool = True,
    force_resume: bool = False,
) -> Experiment:
    """Runs a sweep in the folder `path`, or goes on with the one that is there.

    Args:
        trainable: What an `as_trainable` returns, or a function `train(config, trial)`.
        space: Constants, and Tune's search spaces such as `tune.loguniform(1e-4, 0.1)`.
        path: The experiment's folder. Going on unpickles files there, so use only your own.
        metric: The key that ranks results.
        mode: "min" or "max". By default it follows from the metric's name.
        num_samples: The draws from `space`, in all calls together. Each covers the whole grid.
        max_iterations: The results that a trial may have, in all calls together.
        scheduler: "asha", or one of Tune's schedulers.
        search: "optuna", or one of Tune's searchers. By default, configs are drawn at random.
        keep: How many of the best results keep their checkpoints. None keeps all. By default as
            in the last call for this `path`, and 3 at first.
        callbacks: Tune's callbacks, beside this package's loggers.
        max_concurrent_trials: By default, as many as fit.
        time_budget_s: Ends this call after so long. The next one goes on.
        max_failures: How often a trial is retried from its last checkpoint. -1 for no limit.
        seed: Makes the configs and the trials' seeds repeat.
        progress: Whether to show the trials' progress.
        force_resume: Goes on although the trainable has changed, and retries the failed trials.

    Raises:
        SettingsError: An argument cannot be used, or `path` holds another sweep.
        TuneSGDError: Every trial failed with this error, or another process has the folder.

    Example:
        >>> import tune_sgd
        >>> from ray import tune
        >>> def train(config, trial):
        ...     for epoch in trial.epochs(2):
        ...         trial.report(loss=abs(config["x"] - 3) / (1 + epoch))
        >>> space = {"x": tune.grid_search([1, 4])}
        >>> experiment = tune_sgd.sweep(train, space, path="results/x", metric="loss")
        Best ...
        >>> experiment.history[["config/x", "training_iteration", "loss"]]
           config/x  training_iteration  loss
        0         1                   1   2.0
        1         1                   2   1.0
        2         4                   1   1.0
        3         4                   2   0.5
        >>> experiment.best_config()["x"]
        4
    """
    trainable = arguments.checked_trainable(trainable)
    space = checks.check_dict("space", {} if space is None else space)
    metric, mode = arguments.checked_goal(trainable, space, metric, mode)
    num_samples = checks.check_count("num_samples", num_samples)
    max_iterations = _optional(checks.check_count, "max_iterations", max_iterations)
    keep = keep if keep == "auto" else _optional(checks.check_count, "keep", keep)
    at_once = _optional(checks.check_count, "max_concurrent_trials", max_concurrent_trials)
    time_budget_s = _optional(checks.positive, "time_budget_s", time_budget_s)
    max_failures = checks.check_count("max_failures", max_failures, least=-1)
    seed = _optional(checks.count_from_zero, "seed", seed)
    arguments.check_that_trials_end(trainable, scheduler, max_iterations, time_budget_s)
    scheduler = arguments.checked_scheduler(scheduler, metric, mode)
    max_iterations = arguments.iteration_limit(scheduler, max_iterations)

    with opened(path) as store:
        earlier = store.ledger.about if store.ledger.has_results else None
        if seed is None:
            seed = earlier["arguments"]["seed"] if earlier else secrets.randbits(31)
        search = arguments.checked_search(search, seed)
        kind = "random" if search is None else type(search).__name__
        about = identity.about(trainable, space, metric=metric, mode=mode, seed=seed, search=kind)
        if earlier is None:
            store.clear()
        else:
            identity.check_same(earlier, about, force_resume, store.path)
        retention = Retention(store, metric, mode, keep)
        if about != earlier or retention.keep != store.ledger.keep:
            store.add("sweep", format=ledger.FORMAT_VERSION, about=about, keep=retention.keep)
        configs = _configs(search, space, num_samples, store)
        unfinished = unfinished_trials(store, scheduler, max_iterations, retry=force_resume)
        first_error = None
        if has_work := bool(unfinished) or lacks_trials(store, configs, num_samples):
            _start_ray()
            total = max(configs.total, len(store.ledger.trials))
            done = len(store.ledger.trials) - len(unfinished)
            bar = Progress(total, done, metric, progress, may_stop_early=scheduler is not None)
            queue = TrialQueue(store, configs, unfinished, num_samples, at_once)
            limit = Limit(max_iterations)
            recorder = Recorder(store, limit, scheduler, retention, bar)
            with contextlib.closing(bar):
                _run(
                    store,
                    recorder,
                    with_defaults(trainable, scheduler, metric, mode, max_iterations),
                    search_alg=queue,
                    scheduler=scheduler,
                    stop=limit,
                    callbacks=[recorder, *loggers(), *callbacks],
                    time_budget_s=time_budget_s,
                    max_failures=max_failures,
                )
            first_error = recorder.first_error
            for trial in store.ledger.trials.values():
                if trial.end is None:
                    store.rewind(trial)
        retention.prune()
        experiment = load_experiment(store.path)
        experiment._whole_config = lambda trial_id: config_of(store.ledger.trials[trial_id])
        ending.finish(experiment, store, has_work, first_error)
        return experiment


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


def _optional(check: Any, name: str, value: Any) -> Any:
    return None if value is None else check(name, checks.plain_scalar(value))


def _configs(search: Any, space: dict[str, Any], num_samples: int, store: Store) -> Configs:
    given = store.ledger.about["arguments"]
    if search is None:
        return Configs(space, num_samples, given["seed"], store)
    if isinstance(search, BasicVariantGenerator):
        return GeneratedConfigs(search, space, num_samples, given["seed"], store)
    return SearchedConfigs(search, space, num_samples, store, (given["metric"], given["mode"]))


def _run(store: Store, recorder: Recorder, trainable: Any, **options: Any) -> None:
    start, metric = time.monotonic(), store.ledger.about["arguments"]["metric"]
    try:
        with _quiet_tune(), ending_cleanly():
            tune.run(
                trainable,
                name=store.path.name,
                storage_path=str(store.path.parent),
                reuse_actors=not isinstance(options["scheduler"], ResourceChangingScheduler),
                raise_on_failed_trial=False,
                verbose=0,
                **options,
            )
    except tune.TuneError as error:
        if NO_METRIC in str(recorder.first_error) and recorder.lacks_metric:
            raise recorder.first_error from None  # type: ignore[misc]
        if recorder.lacks_metric or f"specified metric(s) `{metric}`" in str(error):
            raise arguments.unknown_metric(metric, ending.metric_names(store)) from None
        raise
    is_out_of_time = time.monotonic() - start >= (options["time_budget_s"] or float("inf"))
    trials = store.ledger.trials.values()
    if not options["search_alg"].has_run_all and not is_out_of_time:
        done = sum(trial.end is not None for trial in trials)
        print(f"Interrupted after {done} trials. The same call goes on.", file=sys.stderr)
        # Tune returns from a Ctrl-C as if all were done.
        raise KeyboardInterrupt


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

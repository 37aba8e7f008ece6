"""`sweep`: checks its arguments, makes a study of them, and has Tune run that."""

import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from ray.tune import Callback
from ray.tune.schedulers import TrialScheduler
from ray.tune.search import BasicVariantGenerator, Searcher

from tune_sgd.analysis.experiment import Experiment, load_experiment
from tune_sgd.search.arguments import check_space, checked_initial
from tune_sgd.settings import checks
from tune_sgd.storage.store import opened
from tune_sgd.sweeps import arguments, ending, execution
from tune_sgd.sweeps.adaptive_study import AdaptiveStudy
from tune_sgd.sweeps.configs import config_of
from tune_sgd.sweeps.study import Study
from tune_sgd.trial.adaptive import AdaptiveScheduler
from tune_sgd.trial.trainable import PoolTrainable
from tune_sgd.utils.metrics import is_number


def sweep(
    trainable: type[PoolTrainable] | Callable[..., object],
    space: Mapping[str, Any] | None = None,
    *,
    path: str | os.PathLike[str],
    metric: str,
    mode: str | None = None,
    budget: int | None = None,
    initial: Sequence[Mapping[str, Any]] = (),
    num_samples: int = 1,
    max_trials: int | None = None,
    target: float | None = None,
    max_iterations: int | None = None,
    min_iterations: int | None = None,
    scheduler: str | TrialScheduler | None = None,
    search: str | Searcher | BasicVariantGenerator | None = None,
    keep: int | Literal["auto"] | None = "auto",
    callbacks: Sequence[Callback] = (),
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
        mode: "min" or "max". It may be left out if `metric` ends in a word such as "loss".
        budget: The iterations of all trials together, in all calls. It takes the place of
            `num_samples`, `scheduler` and `search`. See docs/budget.rst.
        initial: Configs to run first. What they leave out is drawn from `space`.
        num_samples: The draws from `space`, in all calls together. Each covers the whole grid.
        max_trials: Takes only the first so many configs, as of a large grid.
        target: Once the metric has reached it, no further trial starts.
        max_iterations: The results that a trial may have, in all calls together.
        min_iterations: In a search by budget, the results before which no trial is judged.
        scheduler: "asha", or one of Tune's schedulers.
        search: "adaptive", "optuna", or one of Tune's searchers. By default, configs are drawn
            at random.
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
    max_trials = checks.optional(checks.check_count, "max_trials", max_trials)
    if target is not None and not is_number(target := checks.plain_scalar(target)):
        raise checks.refuse("target", target, "Give a number.")
    max_iterations = checks.optional(checks.check_count, "max_iterations", max_iterations)
    keep = keep if keep == "auto" else checks.optional(checks.check_count, "keep", keep)
    at_once = checks.optional(checks.check_count, "max_concurrent_trials", max_concurrent_trials)
    time_budget_s = checks.optional(checks.positive, "time_budget_s", time_budget_s)
    max_failures = checks.check_count("max_failures", max_failures, least=-1)
    seed = checks.optional(checks.count_from_zero, "seed", seed)
    budget = checks.optional(checks.check_count, "budget", budget)
    min_iterations = checks.optional(checks.check_count, "min_iterations", min_iterations)
    initial = checked_initial(initial, None if isinstance(search, Searcher) else space)
    is_adaptive = arguments.is_adaptive(search, scheduler, budget, num_samples)
    if min_iterations and not is_adaptive:
        raise checks.refuse("min_iterations", min_iterations, "It needs a budget.")
    if is_adaptive and num_samples > 1:
        max_trials = min(num_samples, max_trials or num_samples)
    if is_adaptive and not (budget or time_budget_s or max_trials):
        raise checks.refuse("search", search, "Give it a budget, time_budget_s or max_trials.")
    if max_iterations is None and (time_budget_s is None or is_adaptive):
        arguments.check_that_trials_end(trainable, scheduler)
    scheduler = arguments.checked_scheduler(scheduler, metric, mode)
    max_iterations = arguments.iteration_limit(scheduler, max_iterations)

    with opened(path) as store:
        if not store.ledger.has_results:
            check_space(space)
        if seed is None:
            is_resumed = store.ledger.has_results
            seed = store.ledger.about["arguments"]["seed"] if is_resumed else secrets.randbits(31)
        drawn = store.ledger.drawn * store.ledger.has_results
        if is_adaptive:
            search = None
            scheduler = AdaptiveScheduler(
                time_budget_s=time_budget_s,
                max_iterations=max_iterations,
                min_iterations=min_iterations,
                budget=budget,
                max_trials=max_trials,
                seed=seed,
                initial=initial,
            )
            scheduler.max_concurrent = at_once
        plan = arguments.Plan(
            trainable,
            space,
            metric,
            mode,
            seed,
            num_samples=num_samples,
            max_iterations=max_iterations,
            scheduler=scheduler,
            # A searcher that begins anew, in a changed space, must not repeat its first draws.
            search=arguments.checked_search(search, seed + drawn),
            keep=keep,
            max_concurrent_trials=at_once,
            force_resume=force_resume,
            max_trials=max_trials,
            target=target,
            initial=initial,
            budget=budget,
        )
        study = (AdaptiveStudy if is_adaptive else Study)(store, plan)
        has_work = study.has_more
        first_error = None
        if has_work:
            first_error = execution.run(study, callbacks, time_budget_s, max_failures, progress)
        study.close()
        experiment = load_experiment(store.path)
        experiment._whole_config = lambda trial_id: config_of(store.ledger.trials[trial_id])
        ending.finish(experiment, study, has_work, first_error)
        return experiment

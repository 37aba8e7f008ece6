"""`check`, and what a sweep's space tells the check."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from tune_sgd.checks.findings import Findings
from tune_sgd.checks.rehearser import FailedError
from tune_sgd.checks.search import plain_value
from tune_sgd.patches.tune.searches import searched_in
from tune_sgd.pool.pool import Pool
from tune_sgd.pool.script_switches import script_switches
from tune_sgd.pool.session import Session
from tune_sgd.search.arguments import check_space
from tune_sgd.search.variants import variants
from tune_sgd.settings import checks
from tune_sgd.settings.spec import TrialInfo
from tune_sgd.sweeps import arguments
from tune_sgd.trial.trainable import PoolTrainable
from tune_sgd.utils.configs import leaves


def check(
    trainable: type[PoolTrainable] | Callable[..., object], config: Mapping[str, Any] | None = None
) -> Findings:
    """Rehearses a trial for a few batches, as a sweep does before it starts. See docs/check.rst.

    Args:
        trainable: What an `as_trainable` returns, or a function `train(config, trial)`.
        config: A space, from which one config is drawn. If it has only constants, each of its
            keys counts as searched.

    Returns:
        The findings. `ok` says whether all is well, and printing them shows each comparison.

    Raises:
        TuneSGDError: The code raised this error in the rehearsal.

    Example:
        >>> import tune_sgd
        >>> def train(config, trial):
        ...     for epoch in trial.epochs(2):
        ...         trial.report(loss=config.get("lr", 0.1))
        >>> tune_sgd.check(train, {"lr": 0.01}).ok
        True
        >>> tune_sgd.check(train, {"learning_rate": 0.01})
        workers: skipped. The trial has one worker.
        pause: same. ...
        keys: differs. Nothing reads the searched 'learning_rate' from the config, ...
        files: same. ...
    """
    return check_for(trainable, config, {})


def check_for(
    trainable: object, config: Mapping[str, Any] | None, metrics: Mapping[str, str | None]
) -> Findings:
    """As `check`, for a sweep that ranks by these `metrics`, each with its mode."""
    trainable = arguments.checked_trainable(trainable)
    space = checks.check_dict("config", {} if config is None else config)
    check_space(space)
    drawn = next(variants(space, seed=0))
    search = trainable._search(searched_in(space))
    if not search.values:
        constants = {path: [plain_value(value)] for path, value in leaves(drawn)}
        search = dataclasses.replace(search, values=constants)
    spec = trainable._spec_for(drawn, default_seed=0)
    spec = dataclasses.replace(
        spec, trial=TrialInfo("check", metrics=metrics), switches=script_switches()
    )
    launcher = trainable._launcher_class(spec.pool)
    launcher.check_room(spec.pool.num_workers)
    session: Session[Any] = Session(Pool(launcher, spec), spec)
    try:
        return Findings(trainable._check_alone(session, search, drawn))
    except FailedError as failure:
        raise failure.error from None
    finally:
        session.close()

"""Without this, Tuner.restore draws new values for what only PBT samples."""

from typing import Any

from tune_sgd.patches.tune.base import PBT, Around, workaround


@workaround(PBT, "on_trial_add")
def keep_first_samples(pbt: Any, controller: Any, trial: Any) -> Around:
    before = set(trial.config)
    yield None
    sampled = {key: value for key, value in trial.config.items() if key not in before}
    trial._Trial__unresolved_config = trial._Trial__unresolved_config | sampled

"""Without this, Tuner.restore undoes mutations if the config holds functions."""

from typing import Any

from tune_sgd.patches.tune.base import TRIAL, Around, workaround


@workaround(TRIAL, "set_config")
def keep_mutations(trial: Any, config: dict[str, Any]) -> Around:
    # A restore rebuilds each config from the trial's first, in which functions are placeholders.
    if config is not trial.config:
        first = trial._Trial__unresolved_config
        trial._Trial__unresolved_config = {
            key: first[key] if key in first and trial.config.get(key) is value else value
            for key, value in config.items()
        }
    yield None

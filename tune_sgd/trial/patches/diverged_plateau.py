"""Without this, a diverged trial's repeated score looks like a plateau, and ends the sweep."""

from typing import Any

from tune_sgd.trial.patches.base import Around, workaround


@workaround("ray.tune.stopper.ExperimentPlateauStopper", "__call__")
def skip_diverged(stopper: Any, trial_id: str, result: dict[str, Any]) -> Around:
    # A stopper is not shown the trial, so a key of ours tells whose result it is.
    yield bool(result.get("diverged")) and "time_setup_s" in result

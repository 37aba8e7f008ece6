"""Without this, a diverged trial's repeated score looks like a plateau, and ends the sweep."""

from typing import Any

from tune_sgd.patches.tune.base import Around, workaround


def _is_our_result(stopper: Any, trial_id: str, result: dict[str, Any]) -> bool:
    # A stopper is not shown the trial, so a key of ours tells whose result it is.
    return "time_setup_s" in result


@workaround("ray.tune.stopper.ExperimentPlateauStopper", "__call__", applies=_is_our_result)
def skip_diverged(stopper: Any, trial_id: str, result: dict[str, Any]) -> Around:
    yield bool(result.get("diverged"))

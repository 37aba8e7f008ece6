"""Without this, tune.run keeps no final checkpoint unless asked to."""

from typing import Any

from tune_sgd.patches.tune.base import TRIAL, Around, workaround


@workaround(TRIAL, "should_checkpoint")
def keep_final_model(trial: Any) -> Around:
    config = trial.run_metadata.checkpoint_manager.checkpoint_config
    # The trials of an experiment may share this object, but they share their trainable too.
    if config.checkpoint_at_end is None and trial.last_result.get("done"):
        config.checkpoint_at_end = True
    yield None

"""Without this, a replay mutates at the wrong iteration."""

from typing import Any

from tune_sgd.patches.tune.base import PBT, Around, workaround


@workaround(PBT, "_log_config_on_step")
def log_exploit(pbt: Any, _: Any, donor_state: Any, trial: Any, donor: Any, config: Any) -> Around:
    # Tune logs the donor's last processed result, which need not be the one that is cloned.
    metadata = donor.run_metadata
    processed = metadata.last_result
    metadata.last_result = donor_state.last_result
    yield None
    metadata.last_result = processed

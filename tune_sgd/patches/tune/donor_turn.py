"""Without this, a clone takes its donor's turn for ever if one trial fits at a time."""

from typing import Any

from tune_sgd.patches.tune.base import PBT, Around, workaround


@workaround(PBT, "_exploit")
def let_donor_run(pbt: Any, controller: Any, trial: Any, donor: Any) -> Around:
    # The trial that is furthest behind runs next, and a clone is level with its donor. If it wins
    # the tie and then scores worse, it is cloned from the same checkpoint again.
    yield None
    if not pbt._synch:
        pbt._trial_state[trial].last_train_time += 1e-6

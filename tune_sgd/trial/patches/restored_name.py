"""Without this, Tuner.restore refuses a trainable whose data path has changed."""

import re
from typing import Any

from tune_sgd.errors import warn
from tune_sgd.trial.patches.base import Around, workaround

_BOUND_NAME = re.compile(r"(\w+)_[0-9a-f]{6}")


@workaround("ray.tune.impl.tuner_internal.TunerInternal", "_set_trainable_on_restore")
def take_old_name(tuner: Any, trainable: Any, old_trainable_name: str | None) -> Around:
    # A bound trainable's name is a digest of its settings, and the saved trials go by the old one.
    name = trainable.__name__ if hasattr(trainable, "_settings_class") else ""
    old, new = _BOUND_NAME.fullmatch(old_trainable_name or ""), _BOUND_NAME.fullmatch(name)
    if old and new and old[1] == new[1] and old[0] != new[0]:
        warn(
            "This trainable's settings or creators differ from those that the sweep began with. "
            "The remaining trials go on with the new ones, which is right if only a path changed."
        )
        renamed = type(old[0], (trainable,), {"__module__": trainable.__module__})
        tuner._set_trainable_on_restore(renamed, old[0])
        yield True

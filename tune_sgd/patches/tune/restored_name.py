"""Without this, Tuner.restore refuses a trainable whose data path has changed."""

import re
from typing import Any

from tune_sgd.errors import warn
from tune_sgd.patches.tune.base import Around, is_our_class, workaround

_TUNER = "ray.tune.impl.tuner_internal.TunerInternal"
_BOUND_NAME = re.compile(r"(\w+)_[0-9a-f]{6}")


def _is_our_trainable(tuner: Any, trainable: Any, old_trainable_name: str | None) -> bool:
    return is_our_class(trainable)


@workaround(_TUNER, "_set_trainable_on_restore", applies=_is_our_trainable)
def take_old_name(tuner: Any, trainable: Any, old_trainable_name: str | None) -> Around:
    # A bound trainable's name is a digest of its settings, and the saved trials go by the old one.
    old = _BOUND_NAME.fullmatch(old_trainable_name or "")
    new = _BOUND_NAME.fullmatch(trainable.__name__)
    if old and new and old[1] == new[1] and old[0] != new[0]:
        warn(
            "This trainable's settings or creators differ from those that the sweep began with. "
            "The remaining trials go on with the new ones, which is right if only a path changed."
        )
        renamed = type(old[0], (trainable,), {"__module__": trainable.__module__})
        tuner._set_trainable_on_restore(renamed, old[0])
        yield True

"""The switches of torch, such as TF32, that the user's script has set in the driver."""

import sys

from tune_sgd.utils.serialization import Serialized


def script_switches() -> Serialized | None:
    """Pickled, since a coordinator passes them on without importing torch."""
    if "torch" not in sys.modules:
        return None
    from tune_sgd.training.switches import Switches

    own = Switches().of_script()
    return Serialized.of(own, "torch's switches") if any(own) else None

"""Which GPUs a process sees. It imports no torch, since they are fixed before CUDA starts."""

import os
from collections.abc import Sequence


def show_gpus(gpus: Sequence[str]) -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    # On AMD, Ray sets this one, and it wins over the other.
    if "HIP_VISIBLE_DEVICES" in os.environ:
        os.environ["HIP_VISIBLE_DEVICES"] = ",".join(gpus)


def shown_gpus() -> list[str]:
    """Empty if the environment does not say."""
    names = os.getenv("HIP_VISIBLE_DEVICES") or os.getenv("CUDA_VISIBLE_DEVICES") or ""
    return [name for name in names.split(",") if name]

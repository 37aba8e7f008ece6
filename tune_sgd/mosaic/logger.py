"""`RayLogger`."""

from collections.abc import Mapping
from typing import Any

from tune_sgd.mosaic.quiet_import import composer
from tune_sgd.utils.metrics import plain


class RayLogger(composer.loggers.LoggerDestination):
    """Relays all that is given to `log_metrics` to Tune. Each Trainer gets one without asking.

    A result holds the last value of each key that was logged since the result before it.
    """

    def __init__(self) -> None:
        self._logged: dict[str, Any] = {}

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        for key, value in metrics.items():
            # Tensors are read when the result is due, so that no step waits for the device.
            self._logged[key] = value.detach().clone() if hasattr(value, "detach") else value

    def take(self) -> dict[str, Any]:
        """What was logged since the last call, as plain Python."""
        logged = self._logged
        self._logged = {}
        return {
            key: value.item() if getattr(value, "shape", None) == (1,) else plain(value)
            for key, value in logged.items()
        }

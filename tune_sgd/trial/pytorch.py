"""`PyTorchTrainable`."""

from typing import Any

from tune_sgd.errors import ReplicaMemoryError
from tune_sgd.runners.operator.settings import OperatorSettings
from tune_sgd.trial.halving import in_smaller_parts
from tune_sgd.trial.trainable import PoolTrainable


class PyTorchTrainable(PoolTrainable):
    """A Tune trainable in which each trial is a distributed PyTorch training.

    Keys of the trial's config that name a setting set it. All others are hyperparameters, which
    the creators receive. `PyTorchTrainer.as_trainable` binds the settings that do not vary.
    """

    _settings_class = OperatorSettings

    def _iterate(self) -> dict[str, Any]:
        try:
            result = super()._iterate()
        except ReplicaMemoryError as error:
            session = self._live_session()
            result = in_smaller_parts(session, self._last_checkpoint, self.iteration + 1, error)
        micro = self._live_session().spec.settings.micro_batch_size
        return result | ({"micro_batch_size": micro} if micro else {})

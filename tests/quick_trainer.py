from tests.processes import ProcessPool
from tune_sgd import PyTorchTrainer


class QuickTrainer(PyTorchTrainer):
    """The real trainer, replicas and gloo, with plain processes in place of Ray's actors."""

    def _check_room(self, replicas):
        pass

    def _new_pool(self, settings):
        if not settings.num_workers:
            return super()._new_pool(settings)
        return ProcessPool(self._worker_class, settings, self._hook)

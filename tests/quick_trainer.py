"""The real fronts, replicas and back ends, with plain processes in place of Ray's actors."""

from tests.processes import ProcessPool
from tune_sgd import DistributedSGD, PyTorchTrainer


class OnProcesses:
    def _check_room(self, replicas):
        pass

    def _new_pool(self, settings):
        if not settings.num_workers:
            return super()._new_pool(settings)
        return ProcessPool(self._worker_class, settings, self._hook)


class QuickTrainer(OnProcesses, PyTorchTrainer):
    pass


class QuickSGD(OnProcesses, DistributedSGD):
    pass

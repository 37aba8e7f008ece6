"""The real fronts, pools and back ends, with plain processes in place of Ray's actors."""

from tune_sgd import DistributedSGD, PyTorchTrainer
from tune_sgd.pool.launchers import processes

# Tests are pickled by value, and name these. One that is not installed is passed over.
processes.PRELOAD += ["pytest", "composer", "tune_sgd.pool.launchers.ray_objects"]


class OnProcesses:
    @staticmethod
    def _launcher_class():
        return processes.ProcessLauncher


class QuickTrainer(OnProcesses, PyTorchTrainer):
    pass


class QuickSGD(OnProcesses, DistributedSGD):
    pass


def iterate(trainer, steps=None):
    """One result, as a trial with these settings would report it."""
    return trainer._session.change(lambda runner: runner.loop.iterate(steps, None))[0]

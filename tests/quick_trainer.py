"""The real fronts, pools and back ends, with plain processes in place of Ray's actors."""

from tests import process_launcher as processes
from tune_sgd import DistributedSGD, PyTorchTrainer
from tune_sgd.runners.operator.settings import OperatorSettings
from tune_sgd.settings.sources import SettingsSource, resolve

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


def begin(trainer, **settings):
    """Starts another run on a trainer's warm replicas, as a reused trial does."""
    source = SettingsSource.from_keywords(OperatorSettings, settings)
    spec = resolve(OperatorSettings, source, default_seed=0)
    trainer._session.pool.configure(spec.pool)
    trainer._session.begin(spec)
    return trainer


def iterate(trainer, steps=None):
    """One result, as a trial with these settings would report it."""
    return trainer._session.change(lambda runner: runner.loop.iterate(steps, None))[0]

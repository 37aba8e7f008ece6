"""What Lightning does as a trial ends."""

import os

import lightning as L
import pytest
import torch
from lightning.pytorch.loggers import CSVLogger, MLFlowLogger, WandbLogger

from tests.frameworks.lightning.recipes import Classifier, loaders
from tests.trackers import assert_a_run_each, mlflow_runs, mlflow_uri, wandb_runs
from tests.trials import spec_of
from tune_sgd import ReplicaError
from tune_sgd.lightning.settings import LightningSettings

pytestmark = pytest.mark.frameworks


def spec(options, module=Classifier, workers=1):
    code = {"module_creator": module, "data_creator": loaders, "trainer_config": options}
    return spec_of(LightningSettings, num_workers=workers, **code)


@pytest.mark.parametrize(("fails", "heard"), [(False, "success"), (True, "exception failed")])
def test_only_an_error_is_a_failure(trials, tmp_path, fails, heard):
    def note(word):
        with open(tmp_path / "heard", "a") as file:
            print(word, file=file)

    class Logger(CSVLogger):
        def finalize(self, status):
            note(status)

    class Watching(L.Callback):
        def on_train_epoch_start(self, trainer, module):
            assert not fails

        def on_exception(self, *_):
            note("exception")

    trials.start(
        spec(lambda _: {"max_epochs": 5, "logger": Logger(tmp_path), "callbacks": Watching()})
    )
    if fails:
        with pytest.raises(ReplicaError):
            trials.rows(1)
    else:
        trials.rows(1)
    trials.close()
    assert (tmp_path / "heard").read_text().split() == heard.split()


def test_the_end_of_fit_moves_nothing_to_the_host(trials):
    """On a GPU, the copies of old metrics would pass for new ones."""

    class AsOnAGpu(Classifier):
        def cpu(self):
            raise AssertionError("The model was copied to the host.")

        def on_train_end(self):
            self.trainer.callback_metrics["old"] = torch.ones(()).as_subclass(OnDevice)

    class OnDevice(torch.Tensor):
        def to(self, *args, **kwargs):
            raise AssertionError("A metric was copied to the host.")

    assert trials.start(spec({"max_epochs": 1}, AsOnAGpu)).rows()[-1]["done"]


def test_each_trial_on_a_warm_replica_has_a_wandb_run_of_its_own(trials, tmp_path):
    pytest.importorskip("wandb")
    logged = spec(
        lambda _: {"max_epochs": 2, "logger": WandbLogger(save_dir=tmp_path, offline=True)}
    )
    assert_a_run_each(trials, logged, lambda: wandb_runs(tmp_path))


def test_each_trial_has_one_mlflow_run_across_pauses(trials, tmp_path, monkeypatch):
    pytest.importorskip("mlflow")
    uri = mlflow_uri(tmp_path, monkeypatch)

    def options(config):
        os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
        return {"max_epochs": 2, "logger": MLFlowLogger("test", tracking_uri=uri)}

    assert_a_run_each(trials, spec(options), lambda: mlflow_runs(uri))

"""One run for each trial in wandb and MLflow, which write to local files."""

import os

import pytest
from ray import tune

import tune_sgd
from tests.sweeps import by_budget
from tests.trackers import assert_a_run_each, mlflow_runs, mlflow_uri, wandb_runs
from tests.trials import spec_of
from tune_sgd.runners.function.settings import FunctionSettings

pytestmark = pytest.mark.frameworks
TRAINABLE = tune_sgd.as_trainable(by_budget.train, num_workers=0)


def sweep_twice_and_another(tmp_path, callback):
    for name, iterations in [("first", 1), ("first", 3), ("second", 1)]:
        options = {"metric": "loss", "seed": 0, "max_iterations": iterations}
        tune_sgd.sweep(TRAINABLE, {"x": 1}, path=tmp_path / name, **options, callbacks=[callback()])


def test_tunes_mlflow_callback(small_ray, tmp_path, monkeypatch):
    mlflow = pytest.importorskip("mlflow")
    from ray.air.integrations.mlflow import MLflowLoggerCallback

    uri = mlflow_uri(tmp_path, monkeypatch)
    sweep_twice_and_another(tmp_path, lambda: MLflowLoggerCallback(uri, experiment_name="test"))
    runs = mlflow_runs(uri)
    curves = [mlflow.MlflowClient(uri).get_metric_history(run.info.run_id, "loss") for run in runs]
    assert sorted([each.step for each in curve] for curve in curves) == [[1], [1, 2, 3]]
    assert {run.info.status for run in runs} == {"FINISHED"}


@pytest.mark.release
def test_tunes_wandb_callback_also_when_the_sweep_is_stopped(small_ray, tmp_path):
    pytest.importorskip("wandb")
    from ray.air.integrations.wandb import WandbLoggerCallback

    class Stop(tune.Callback):
        def on_trial_result(self, **_):
            tune_sgd.load_experiment(tmp_path / "third").stop()

    def callback():
        return WandbLoggerCallback("test", mode="offline", dir=str(tmp_path))

    sweep_twice_and_another(tmp_path, callback)
    assert (len(wandb_runs(tmp_path)), len([*tmp_path.rglob("offline-run-*")])) == (2, 3)
    callbacks = [callback(), Stop()]
    tune_sgd.sweep(TRAINABLE, {"x": 1}, path=tmp_path / "third", metric="loss", callbacks=callbacks)
    assert len(wandb_runs(tmp_path)) == 3


def test_a_function_that_logs_to_mlflow_itself(trials, tmp_path, monkeypatch):
    pytest.importorskip("mlflow")
    uri = mlflow_uri(tmp_path, monkeypatch)

    def train(config, trial):
        import mlflow

        os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
        mlflow.set_tracking_uri(uri)
        mlflow.set_experiment("test")
        with mlflow.start_run():
            # It differs at each start, as a mutated hyperparameter does.
            mlflow.log_params({"start": os.urandom(4).hex()})
            mlflow.log_param("other", os.urandom(4).hex())
            for epoch in trial.epochs(3):
                mlflow.log_metric("epoch", epoch)
                trial.report(loss=1)

    spec = spec_of(FunctionSettings, train=train, num_workers=1)
    assert_a_run_each(trials, spec, lambda: mlflow_runs(uri))
    assert sorted(run.data.metrics["epoch"] for run in mlflow_runs(uri)) == [0, 1]

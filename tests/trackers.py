"""Reading what wandb and MLflow have written to local files."""

import dataclasses

from tune_sgd.settings.spec import TrialInfo


def wandb_runs(folder):
    """Offline, each start makes a folder. `wandb sync` joins those that have one id."""
    return {path.name.split("-", 3)[3] for path in folder.rglob("offline-run-*")}


def mlflow_uri(folder, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    return (folder / "mlruns").as_uri()


def mlflow_runs(uri):
    import mlflow

    client = mlflow.MlflowClient(uri)
    return client.search_runs([client.get_experiment_by_name("test").experiment_id])


def assert_a_run_each(trials, spec, runs):
    """A trial pauses for one of another sweep that has the same id, and then goes on."""
    first, other = (dataclasses.replace(spec, trial=TrialInfo("a", sweep_id=n)) for n in "12")
    trials.start(first).rows(1)
    saved = trials.save()
    trials.start(other).rows(1)
    trials.start(first, saved).rows(1)
    trials.close()
    assert len(runs()) == 2

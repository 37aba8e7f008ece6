"""Running real sweeps in tests."""

from ray import tune

from tests import toys
from tune_sgd import PyTorchTrainer


def trainable(**settings):
    return PyTorchTrainer.as_trainable(**{**toys.REGRESSION, **settings})


def run(trainable, tmp_path, iterations=None, **options):
    defaults = {"verbose": 0, "reuse_actors": True, "raise_on_failed_trial": False}
    if iterations:
        defaults["stop"] = {"training_iteration": iterations}
    return tune.run(trainable, storage_path=str(tmp_path), name="sweep", **defaults | options)


def fit(trainable, tmp_path, iterations, space, run_options=None, **options):
    return tune.Tuner(
        trainable,
        param_space=space,
        tune_config=tune.TuneConfig(**{"reuse_actors": True} | options),
        run_config=tune.RunConfig(
            name="sweep",
            storage_path=str(tmp_path),
            stop={"training_iteration": iterations},
            verbose=0,
            **run_options or {},
        ),
    ).fit()


def errors(analysis):
    return [
        str(trial.get_error()) if trial.status == "ERROR" else None for trial in analysis.trials
    ]

"""The sweep in tests/data/interrupted_pbt_format_1.tar.gz, which the first release began.

It was killed after one exploit, with its last snapshot at iteration 5 of 6. Running this module
with a folder starts such a sweep, but the sample must never be written again.
"""

import sys

from ray import tune

import tune_sgd
from tests import toys


def set_rate(config):
    return config | {"lr": 0.0123}


def trainable():
    return tune_sgd.PyTorchTrainer.as_trainable(
        **toys.REGRESSION, **toys.PLAIN, config={"width": 8}, max_grad_norm=None, num_workers=0
    )


def space():
    # A class without a module of its own is pickled whole, and names its base class by module.
    operator = type("Mine", (tune_sgd.TrainingOperator,), {"__module__": "__main__"})
    return {"lr": tune.grid_search([1e-5, 0.05]), "training_operator_cls": operator}


if __name__ == "__main__":
    tune_sgd.init(num_cpus=1)
    pbt = tune_sgd.PopulationBasedTraining(
        perturbation_interval=4,
        hyperparam_mutations={"lr": [0.0123]},
        custom_explore_fn=set_rate,
        quantile_fraction=0.5,
        synch=True,
    )
    tune.Tuner(
        trainable(),
        param_space=space(),
        tune_config=tune.TuneConfig(scheduler=pbt, metric="val_loss", mode="min"),
        run_config=tune.RunConfig(
            name="sweep",
            storage_path=sys.argv[1],
            stop={"training_iteration": 6},
            callbacks=tune_sgd.loggers(),
            verbose=0,
        ),
    ).fit()

"""A PBT sweep that stalls after one exploit, for a test to kill and then to restore."""

import sys
import time
from pathlib import Path

from ray import tune

import tune_sgd
from tests import toys
from tune_sgd import PyTorchTrainable, TrainingOperator

folder, action = Path(sys.argv[1]), sys.argv[2]


class Stalling(TrainingOperator):
    def validate(self, iterator, info):
        if self.config["lr"] == 0.0123 and self.epoch == 6 and not (folder / "stalled").exists():
            (folder / "stalled").touch()
            time.sleep(600)
        return super().validate(iterator, info)


tune_sgd.init(num_cpus=1)
# With functions in the space, which is what makes a restore rebuild each config.
space = toys.REGRESSION | {"training_operator_cls": Stalling, "num_workers": 0}
space["lr"] = tune.grid_search([1e-5, 0.05])
if action == "start":
    pbt = tune.schedulers.PopulationBasedTraining(
        "training_iteration",
        perturbation_interval=4,
        custom_explore_fn=lambda config: config | {"lr": 0.0123},
        quantile_fraction=0.5,
        synch=True,
    )
    tuner = tune.Tuner(
        PyTorchTrainable,
        param_space=space,
        tune_config=tune.TuneConfig(
            scheduler=pbt, metric="val_loss", mode="min", reuse_actors=True
        ),
        run_config=tune.RunConfig(
            name="sweep", storage_path=str(folder), stop={"training_iteration": 6}, verbose=0
        ),
    )
else:
    tuner = tune.Tuner.restore(str(folder / "sweep"), PyTorchTrainable, param_space=space)
sys.exit(len(tuner.fit().errors))

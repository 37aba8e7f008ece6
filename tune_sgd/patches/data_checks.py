"""Checks of each Ray Data pipeline that a replica runs. Only Ray Data imports this module."""

from typing import Any

import ray
from ray.data._internal.execution.execution_callback import ExecutionCallback
from ray.data._internal.execution.operators.base_physical_operator import AllToAllOperator

from tune_sgd.errors import SettingsError, warn
from tune_sgd.patches.changes import warning_if_changed
from tune_sgd.patches.cluster import may_autoscale
from tune_sgd.patches.ray_data import is_unseeded


class PipelineChecks(ExecutionCallback):
    """Refuses a pipeline whose tasks could never run, and warns of one that has no seed."""

    def before_execution_starts(self, executor: Any) -> None:
        with warning_if_changed("a Ray Dataset waits for ever for a CPU, or lacks a seed"):
            _check_free_cpus(max(map(_cpus_for, executor._topology), default=0))
            # A materialized dataset, as from `train_test_split`, no longer shows how it was made.
            steps = (step for each in executor._topology for step in each._logical_operators)
            if step := next(filter(is_unseeded, steps), None):
                warn(
                    f"Ray Data's {step.name} has no seed, and data_seed does not reach it. A split "
                    "made this way differs in each trial and after each resume, so training rows "
                    "leak into validation. Pass seed=0, as in train_test_split(0.2, seed=0)."
                )


def _check_free_cpus(needed: float) -> None:
    """Ray Data's tasks run outside every placement group, and trials may reserve all CPUs."""
    free = {n["NodeID"]: n["Resources"].get("CPU", 0.0) for n in ray.nodes() if n["Alive"]}
    for group in ray.util.placement_group_table().values():
        for index, node in group["bundles_to_node_id"].items():
            if group["state"] != "REMOVED" and node in free:
                free[node] -= group["bundles"][index].get("CPU", 0.0)
    most = max(free.values())
    if needed > most + 1e-9 and not may_autoscale():
        raise SettingsError(
            f"This Ray Dataset's tasks need {needed:g} CPU outside the trials' reservations, "
            f"but no machine has more than {max(most, 0):g} left. Leave one free, by lowering "
            "max_concurrent_trials or num_workers, or with coordinator_cpus=0. Or call "
            "materialize() on the dataset before the training starts."
        )


def _cpus_for(operator: Any) -> float:
    # These operators state no need, but start tasks of one CPU, except to reorder blocks.
    if isinstance(operator, AllToAllOperator) and "RandomizeBlock" not in operator.name:
        return 1.0
    return float(operator.min_scheduling_resources().cpu)

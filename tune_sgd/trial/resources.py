"""What a trial asks Tune for, and how many replicas it starts in what it got."""

import dataclasses

import ray
from ray.tune import PlacementGroupFactory

from tune_sgd.errors import SettingsError, warn
from tune_sgd.patches.cluster import may_autoscale
from tune_sgd.pool import capacity
from tune_sgd.pool.placement import Bundle
from tune_sgd.settings.groups import PoolSettings, TrialSettings
from tune_sgd.utils.bundles import fits


def placeholder_request() -> PlacementGroupFactory:
    """For a trial that can only fail. It fits a full cluster, so the error comes at once.

    Raising in the driver instead would end the whole sweep.
    """
    return PlacementGroupFactory([{"memory": 1}])


def full_request(pool: PoolSettings, trial: TrialSettings) -> PlacementGroupFactory:
    head = {"CPU": trial.coordinator_cpus}
    if not pool.num_workers:
        return PlacementGroupFactory([_as_coordinator(pool, trial).resources])
    bundles = [head, *[pool.resources] * pool.num_workers]
    return PlacementGroupFactory(bundles, strategy=trial.placement_strategy)


def request(pool: PoolSettings, trial: TrialSettings) -> PlacementGroupFactory:
    problem = shortfall(pool, trial) if ray.is_initialized() else None
    if problem and not may_autoscale():
        return placeholder_request()
    if problem:
        warn(f"Trials will wait for the cluster to grow: {problem}")
    return full_request(pool, trial)


def shortfall(pool: PoolSettings, trial: TrialSettings) -> str | None:
    nodes = capacity.cluster_nodes()
    if not pool.num_workers:
        return capacity.shortfall(nodes, _as_coordinator(pool, trial))
    return capacity.shortfall(nodes, pool, trial.coordinator_cpus, trial.placement_strategy)


def _as_coordinator(pool: PoolSettings, trial: TrialSettings) -> PoolSettings:
    """With num_workers=0 the coordinator is the replica, and one bundle serves as both."""
    cpus = max(trial.coordinator_cpus, pool.resources.get("CPU", 0))
    return dataclasses.replace(pool, resources_per_worker={**pool.resources, "CPU": cpus})


def fit_to_reservation(
    pool: PoolSettings,
    trial: TrialSettings,
    got: PlacementGroupFactory,
    asked: PlacementGroupFactory | None,
) -> tuple[PoolSettings, list[Bundle]]:
    """The pool that a trial starts in the reservation that it `got`, and each replica's bundle.

    `asked` is what the trainable's class would ask for this config, if that is not the usual.
    """
    if got == placeholder_request():
        raise SettingsError(
            shortfall(pool, trial) or "Ray was too small when this trial was added. Run it again."
        )
    group = ray.util.get_current_placement_group()
    assert group is not None
    first = 0 if got.head_bundle_is_empty else 1
    bundles = [
        Bundle(group, index)
        for index, bundle in list(enumerate(got.bundles))[first:]
        if fits([bundle], {}, pool.resources, 1)
    ]
    if got == asked or (not bundles and first < len(got.bundles)):
        # The user's reservation, as by tune.with_resources: the config decides.
        if len(bundles) < pool.num_workers:
            raise SettingsError(
                f"num_workers={pool.num_workers} needs {pool.num_workers} bundles of "
                f"{pool.resources} beside the coordinator's, but the trial's reservation "
                f"{got.bundles} has {len(bundles)}. Remove tune.with_resources, and use the "
                "settings num_workers, resources_per_worker and coordinator_cpus."
            )
        bundles = bundles[: pool.num_workers]
    # Otherwise the reservation decides. A scheduler may have changed it and not the config, or
    # the config and not it.
    if (
        bundles
        and len({str(got.bundles[bundle.number]) for bundle in bundles}) == 1
        and got != asked
    ):
        cpus = got.bundles[bundles[0].number].get("CPU", 0)
        pool = dataclasses.replace(pool, resources_per_worker={**pool.resources, "CPU": cpus})
    return dataclasses.replace(pool, num_workers=len(bundles)), bundles

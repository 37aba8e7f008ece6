"""Removing a placement group without losing its resources.

Ray 2.61 never gets back the resources of a group that is removed in the millisecond in which it is
being placed. Every later request for them then waits for ever.
"""

import logging
import time

import ray
from ray.util.placement_group import PlacementGroup

from tune_sgd.pool import capacity

logger = logging.getLogger(__name__)

#: Ray tries again to place a waiting group at least once a second.
_PATIENCE_S = 5.0


def remove_group(group: PlacementGroup) -> None:
    wait_until_removable(group)
    ray.util.remove_placement_group(group)


def wait_until_removable(group: PlacementGroup) -> None:
    deadline = time.monotonic() + _PATIENCE_S
    try:
        while not _is_removable(group) and time.monotonic() < deadline:
            time.sleep(0.002)
    except Exception as error:
        logger.warning("Cannot tell whether Ray is placing a group (%r), so removing it.", error)


def _is_removable(group: PlacementGroup) -> bool:
    """Whether Ray has placed the group, or has it in its queue and no room for it."""
    from ray._private.state import available_resources_per_node

    entry = ray.util.placement_group_table(group)
    if entry["state"] in ("CREATED", "REMOVED"):
        return True
    demands = capacity.cluster_status().resource_demands.placement_group_demand
    if not any(each.pg_id == group.id.hex() and each.state == "PENDING" for each in demands):
        return False
    rooms = list(available_resources_per_node().values())
    head, *others = entry["bundles"].values()
    worker = others[-1] if others else head
    return not capacity.fits(rooms, head, worker, len(others), entry["strategy"])

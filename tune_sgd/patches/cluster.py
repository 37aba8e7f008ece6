"""What Ray's scheduler sees, and removing a placement group without losing its resources."""

import logging
import time
from typing import TYPE_CHECKING

import ray
from ray.util.placement_group import PlacementGroup

from tune_sgd.patches.changes import warning_if_changed
from tune_sgd.utils.bundles import fits

if TYPE_CHECKING:
    from ray.autoscaler.v2.schema import ClusterStatus

logger = logging.getLogger(__name__)

#: Ray tries again to place a waiting group at least once a second.
_PATIENCE_S = 5.0


def cluster_status() -> "ClusterStatus":
    """What the autoscaler sees: each node's use, and the requests that wait."""
    from ray.autoscaler.v2.sdk import get_cluster_status

    return get_cluster_status(ray.get_runtime_context().gcs_address)


def may_autoscale() -> bool:
    """Whether a node was started by an autoscaler or by KubeRay, which give it a type or an id."""
    try:
        status = cluster_status()
        return any(
            node.instance_id or node.ray_node_type_name != f"node_{node.node_id}"
            for node in (*status.active_nodes, *status.idle_nodes)
        )
    except Exception as error:
        logger.warning("Cannot tell whether this Ray autoscales (%r), so assuming it may.", error)
        return True


def machine_gpus() -> tuple[str, ...]:
    """In a worker: Ray's GPUs on its machine, as CUDA_VISIBLE_DEVICES would name them."""
    with warning_if_changed("the workers of a grown trial do not see each other's GPUs"):
        node = ray.get_runtime_context().get_node_id()
        count = next(int(n["Resources"].get("GPU", 0)) for n in ray.nodes() if n["NodeID"] == node)
        names = ray._private.worker.global_worker.original_visible_accelerator_ids["GPU"]
        return tuple(map(str, range(count) if names is None else names[:count]))
    return ()


def remove_group(group: PlacementGroup) -> None:
    wait_until_removable(group)
    ray.util.remove_placement_group(group)


def wait_until_removable(group: PlacementGroup) -> None:
    """Ray 2.61 loses the resources of a group that is removed just as it is being placed."""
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
    demands = cluster_status().resource_demands.placement_group_demand
    if not any(each.pg_id == group.id.hex() and each.state == "PENDING" for each in demands):
        return False
    rooms = list(available_resources_per_node().values())
    head, *others = entry["bundles"].values()
    worker = others[-1] if others else head
    return not fits(rooms, head, worker, len(others), entry["strategy"])

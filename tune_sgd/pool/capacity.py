"""Whether a request can ever fit this Ray, and what to say if not."""

import logging
import math
from collections.abc import Mapping, Sequence

import ray

from tune_sgd.settings.groups import PoolSettings

logger = logging.getLogger(__name__)

Resources = Mapping[str, float]
Nodes = Sequence[Resources]


def cluster_nodes() -> list[Resources]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def may_autoscale() -> bool:
    """Whether a node was started by an autoscaler or by KubeRay, which give it a type or an id."""
    try:
        from ray.autoscaler.v2.sdk import get_cluster_status

        status = get_cluster_status(ray.get_runtime_context().gcs_address)
        return any(
            node.instance_id or node.ray_node_type_name != f"node_{node.node_id}"
            for node in (*status.active_nodes, *status.idle_nodes)
        )
    except Exception as error:
        logger.warning("Cannot tell whether this Ray autoscales (%r), so assuming it may.", error)
        return True


def fits(
    nodes: Nodes, head: Resources, worker: Resources, count: int, strategy: str = "PACK"
) -> bool:
    """Whether a `head` bundle, which may be empty, and `count` bundles of `worker` fit."""
    for home, node in enumerate(nodes):
        if head and not _times(node, head):
            continue
        rest = {name: amount - head.get(name, 0) for name, amount in node.items()}
        room = [_times(rest if i == home else other, worker) for i, other in enumerate(nodes)]
        if strategy == "STRICT_PACK":
            room = [room[home]]
        elif strategy == "STRICT_SPREAD":
            room = [min(1, n) for i, n in enumerate(room) if not (head and i == home)]
        if sum(room) >= count:
            return True
    return False


def shortfall(
    nodes: Sequence[Resources],
    pool: PoolSettings,
    coordinator_cpus: float = 0,
    strategy: str = "PACK",
    owner: str = "this Ray",
) -> str | None:
    """Why the pool and its coordinator do not fit `nodes`, with the fix. None if they do."""
    head = {"CPU": coordinator_cpus} if coordinator_cpus else {}
    worker, count = pool.resources, max(pool.num_workers, 1)
    if fits(nodes, head, worker, count, strategy):
        return None
    fixes = ["lower num_workers"] if fits(nodes, head, worker, 1, strategy) else []
    if head and fits(nodes, {}, worker, count, strategy):
        fixes.append("set coordinator_cpus=0")
    for name in dict.fromkeys([*worker, *head]):
        needed = head.get(name, 0) + worker.get(name, 0) * count
        total = sum(node.get(name, 0) for node in nodes)
        if needed <= total + 1e-9:
            continue
        own = head.get(name)
        parts = f" ({own:g} coordinator + {needed - own:g} for workers)" if own else ""
        unit = name + "s" * (name in ("CPU", "GPU") and needed != 1)
        cause = f"needs {needed:g} {unit}{parts}, but {owner} has {total:g}"
        if name == "GPU" and not total:
            fixes = ["set use_gpu=False"]
        break
    else:
        cause = (
            f"needs {dict(worker)} for each worker on one machine, placed by {strategy}, and "
            f"{owner} has no such room"
        )
        if strategy.startswith("STRICT"):
            fixes.append("set placement_strategy='PACK'")
    fix = ", or ".join(fixes or ["lower resources_per_worker", "give Ray more"])
    return f"num_workers={pool.num_workers} {cause}. {fix[0].upper()}{fix[1:]}."


def _times(room: Resources, bundle: Resources) -> int:
    return min(math.floor(room.get(name, 0) / amount + 1e-9) for name, amount in bundle.items())

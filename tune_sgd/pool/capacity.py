"""Whether a request can ever fit this Ray, and what to say if not."""

import logging
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

import ray

from tune_sgd.settings.groups import PoolSettings

logger = logging.getLogger(__name__)

Resources = Mapping[str, float]
Nodes = Sequence[Resources]


def cluster_nodes() -> list[Resources]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def guard_data_tasks() -> None:
    """Has Ray Data check each pipeline that this process runs. It imports nothing."""
    name = "RAY_DATA_EXECUTION_CALLBACKS"
    ours = "tune_sgd.pool.data_tasks.NeedsFreeCpu,tune_sgd.pool.data_tasks.NeedsSeed"
    if ours not in (others := os.getenv(name, "")):
        os.environ[name] = f"{others},{ours}".lstrip(",")


def cluster_status() -> Any:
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


def fits(
    nodes: Nodes, head: Resources, worker: Resources, count: int, strategy: str = "PACK"
) -> bool:
    """Whether a `head` bundle, which may be empty, and `count` bundles of `worker` fit."""
    for home, node in enumerate(nodes):
        if head and not times_it_fits(head, node):
            continue
        rest = {name: amount - head.get(name, 0) for name, amount in node.items()}
        room = [times_it_fits(worker, rest if i == home else each) for i, each in enumerate(nodes)]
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


def times_it_fits(bundle: Resources, room: Resources) -> int:
    return min(math.floor(room.get(name, 0) / amount + 1e-9) for name, amount in bundle.items())

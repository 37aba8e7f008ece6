"""Whether a request can ever fit this Ray, and what to say if not."""

import ray

from tune_sgd.settings.groups import PoolSettings
from tune_sgd.utils.bundles import Nodes, fits


def cluster_nodes() -> Nodes:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


def shortfall(
    nodes: Nodes,
    pool: PoolSettings,
    coordinator_cpus: float = 0,
    strategy: str = "PACK",
    owner: str = "this Ray",
) -> str | None:
    """Why the pool and its coordinator do not fit `nodes`, with the fix. None if they do."""
    head = {"CPU": coordinator_cpus} if coordinator_cpus else {}
    worker = pool.resources
    count = max(pool.num_workers, 1)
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
        if 0 < (fraction := worker.get("GPU", 0)) < 1:
            cause += f", where a GPU holds {int(1 / fraction + 1e-9)} of them"
        if strategy.startswith("STRICT"):
            fixes.append("set placement_strategy='PACK'")
    fix = ", or ".join(fixes or ["lower resources_per_worker", "give Ray more"])
    return f"num_workers={pool.num_workers} {cause}. {fix[0].upper()}{fix[1:]}."

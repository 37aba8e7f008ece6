"""Whether bundles of resources, such as `{"CPU": 1}`, fit on a cluster's nodes."""

import math
from collections.abc import Mapping, Sequence

Resources = Mapping[str, float]
Nodes = Sequence[Resources]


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


def times_it_fits(bundle: Resources, room: Resources) -> int:
    return min(math.floor(room.get(name, 0) / amount + 1e-9) for name, amount in bundle.items())

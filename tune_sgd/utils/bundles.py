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
    return min(_times(name, amount, room.get(name, 0)) for name, amount in bundle.items())


def _times(name: str, amount: float, room: float) -> int:
    if name == "GPU" and amount < 1:
        # Ray takes each fraction from one GPU. Free fractions count as if they were on one.
        whole, rest = divmod(room + 1e-9, 1)
        return int(whole) * math.floor(1 / amount + 1e-9) + math.floor(rest / amount)
    return math.floor(room / amount + 1e-9)

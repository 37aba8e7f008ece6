"""Working out each replica's rank, address, GPU and back end from where the replicas run."""

from collections.abc import Sequence
from dataclasses import dataclass

from tune_sgd.distributed.rank_info import LOOPBACK, RankInfo
from tune_sgd.errors import SettingsError
from tune_sgd.settings.groups import PoolSettings


@dataclass(frozen=True)
class ReplicaLocation:
    """Where one replica runs."""

    node_id: str
    address: str
    name: str
    #: The GPU that Ray gave it, as CUDA_VISIBLE_DEVICES would name it: an index or a UUID.
    gpu: str | None = None
    #: All that Ray has on its machine.
    machine_gpus: tuple[str, ...] = ()


Locations = Sequence[ReplicaLocation]


def visible_gpus(
    location: ReplicaLocation, locations: Locations, may_grow: bool = False
) -> list[str]:
    """The pool's GPUs on this replica's machine. NCCL needs to see them to copy between them.

    A process cannot see more GPUs later, so in a pool that `may_grow` it sees all from its start.
    """
    if location.gpu is None:
        return []
    own = {h.gpu for h in locations if h.node_id == location.node_id and h.gpu is not None}
    return sorted(own.union(location.machine_gpus if may_grow else ()))


def choose_backend(settings: PoolSettings, locations: Locations) -> str:
    one_host = len({location.node_id for location in locations}) == 1
    if settings.backend == "shm" and not one_host:
        raise SettingsError(
            "backend='shm' needs all replicas on one machine, but they are spread over several. "
            "Use backend='auto', or in a trial placement_strategy='STRICT_PACK'."
        )
    if settings.backend != "auto":
        return settings.backend
    if settings.use_gpu:
        # NCCL refuses two ranks on one GPU, which only fractions allow.
        return "nccl" if settings.resources["GPU"] == 1 else "gloo"
    return "shm" if one_host else "gloo"


def assign_ranks(
    settings: PoolSettings, locations: Locations, visible: Sequence[Sequence[str]]
) -> list[RankInfo]:
    """Each `RankInfo`, without its port. `visible` holds each rank's CUDA_VISIBLE_DEVICES."""
    nodes = [location.node_id for location in locations]
    node_order = list(dict.fromkeys(nodes))
    addresses = [LOOPBACK if len(node_order) == 1 else location.address for location in locations]
    backend = choose_backend(settings, locations)
    return [
        RankInfo(
            rank=rank,
            size=len(locations),
            local_rank=nodes[:rank].count(location.node_id),
            local_size=nodes.count(location.node_id),
            host_rank=node_order.index(location.node_id),
            address=addresses[rank],
            store_address=addresses[0],
            backend=backend,
            may_fall_back=settings.backend == "auto",
            gpu_index=None if location.gpu is None else visible[rank].index(location.gpu),
            timeout_s=settings.timeout_s,
            start_timeout_s=settings.start_timeout_s,
        )
        for rank, location in enumerate(locations)
    ]

"""From where the replicas landed to each one's rank, address, GPU and back end."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tune_sgd.errors import SettingsError
from tune_sgd.settings import PoolSettings
from tune_sgd.sync.seat import LOOPBACK, Seat


@dataclass(frozen=True)
class Host:
    """Where one replica runs."""

    node_id: str
    address: str
    name: str
    pid: int
    #: The GPU that Ray gave it, as CUDA_VISIBLE_DEVICES would name it: an index or a UUID.
    gpu: str | None = None


def visible_gpus(host: Host, hosts: Sequence[Host]) -> list[str]:
    """The pool's GPUs on this replica's machine. NCCL needs to see them to copy between them."""
    if host.gpu is None:
        return []
    return sorted({h.gpu for h in hosts if h.node_id == host.node_id and h.gpu is not None})


def choose_backend(settings: PoolSettings, hosts: Sequence[Host]) -> str:
    one_host = len({host.node_id for host in hosts}) == 1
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


def seats(
    settings: PoolSettings, hosts: Sequence[Host], visible: Sequence[Sequence[str]]
) -> list[Seat]:
    """Each rank's seat, but for the port. `visible` holds each rank's CUDA_VISIBLE_DEVICES."""
    nodes = [host.node_id for host in hosts]
    node_order = list(dict.fromkeys(nodes))
    addresses = [LOOPBACK if len(node_order) == 1 else host.address for host in hosts]
    backend = choose_backend(settings, hosts)
    return [
        Seat(
            rank=rank,
            size=len(hosts),
            local_rank=nodes[:rank].count(host.node_id),
            local_size=nodes.count(host.node_id),
            host_rank=node_order.index(host.node_id),
            address=addresses[rank],
            store_address=addresses[0],
            backend=backend,
            may_fall_back=settings.backend == "auto",
            gpu_index=None if host.gpu is None else visible[rank].index(host.gpu),
            timeout_s=settings.timeout_s,
            start_timeout_s=settings.start_timeout_s,
        )
        for rank, host in enumerate(hosts)
    ]

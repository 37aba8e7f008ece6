"""`RankInfo`, in a module of its own because the coordinator builds it without importing torch."""

from dataclasses import dataclass

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True, kw_only=True)
class RankInfo:
    """All that a replica needs to join a process group."""

    rank: int = 0
    size: int = 1
    #: The rank among the replicas on this host, and how many they are.
    local_rank: int = 0
    local_size: int = 1
    host_rank: int = 0
    #: The address at which the other ranks reach this one.
    address: str = LOOPBACK
    #: Where rank 0 listens. A lone replica needs no port.
    store_address: str = LOOPBACK
    port: int = 0
    backend: str = "gloo"
    #: Whether gloo will do if shared memory cannot be had.
    may_fall_back: bool = False
    #: The index among the visible GPUs. None trains on the CPU.
    gpu_index: int | None = None
    timeout_s: float = 1800.0
    start_timeout_s: float = 600.0

    def environment(self) -> dict[str, str]:
        """The variables that torchrun would set, which many libraries read."""
        return {
            "RANK": str(self.rank),
            "WORLD_SIZE": str(self.size),
            "LOCAL_RANK": str(self.local_rank),
            "LOCAL_WORLD_SIZE": str(self.local_size),
            "NODE_RANK": str(self.host_rank),
            "MASTER_ADDR": self.store_address,
            "MASTER_PORT": str(self.port),
        }

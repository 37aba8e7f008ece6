"""Moving a sharded run's checkpoint between the caller and the replicas, never whole in memory."""

from pathlib import Path

from tune_sgd.pool.pool import Pool
from tune_sgd.pool.spool import CHUNK_BYTES, InSpool
from tune_sgd.utils.files import SeenFile


def save(pool: Pool, path: Path) -> None:
    """Fills the empty file at `path`."""
    target = SeenFile.at(path)
    is_seen = pool.is_beside_caller(every_rank=False) and pool.call(lambda r: r.sees(target))[0]
    if not is_seen:
        target = pool.call(lambda replica: replica.spool())[0]
    pool.call(lambda replica: replica.runner.save_shards(target))
    if not is_seen:
        with path.open("wb") as file:
            while chunk := pool.call(lambda replica: replica.unspool(file.tell()))[0]:
                file.write(chunk)


def deliver(pool: Pool, path: Path) -> SeenFile | InSpool:
    """Makes sure that every replica can map the file at `path`, or a copy."""
    seen = SeenFile.at(path)
    if pool.sees(seen):
        return seen
    pool.call(lambda replica: replica.spool())
    with path.open("rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            pool.call(lambda replica: replica.spool(chunk))
    return InSpool()

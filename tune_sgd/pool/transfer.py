"""Moving checkpoints between the caller and the replicas. A sharded one is never whole in RAM."""

from pathlib import Path
from typing import Any

from tune_sgd.pool.pool import Pool
from tune_sgd.pool.spool import CHUNK_BYTES, InSpool, Snapshot, Spool
from tune_sgd.settings.spec import RunSpec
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


def snapshot(pool: Pool, spec: RunSpec[Any]) -> Snapshot:
    """A checkpoint of the run. Only a sharded one goes through a file."""
    if not spec.is_sharded or pool.size == 1:
        return pool.call(lambda replica: replica.runner.save(None))[0] or b""
    spool = Spool()
    save(pool, spool.path)
    return spool


def build(pool: Pool, spec: RunSpec[Any], source: SeenFile | InSpool | Snapshot | None) -> None:
    saved = deliver(pool, source.path) if isinstance(source, Spool) else source
    pool.call(lambda replica: replica.build(spec, saved))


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

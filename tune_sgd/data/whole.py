"""A validation loader that gives every rank the batches which one process would get."""

from tune_sgd.data.loader import ShardedLoader
from tune_sgd.data.splitting import BatchSplitter
from tune_sgd.distributed.communicator import Communicator


class _Uncut(BatchSplitter):
    """It still knows the number of ranks, so that a stream is checked to be alike on all."""

    def cut(self, total: int, offset: int = 0) -> tuple[range, int]:
        return range(total), total


def whole_loader(split: ShardedLoader, comm: Communicator, seed: int) -> ShardedLoader:
    """Collective. Reads the data of `split`, whose building has compared the ranks' data."""
    # As rank 0, so that all draw the same augmentation. Rank 0 reads a Ray Dataset for all.
    reader = comm if split.scatter else Communicator(0, 1, comm.device, comm.backend)
    return ShardedLoader(split.source, reader, True, seed, 1, _Uncut(0, comm.size))

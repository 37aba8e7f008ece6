"""`BatchCursor`: takes training batches from a loader, and moves a position past them."""

from collections.abc import Callable, Iterable

from torch import nn

from tune_sgd.data.loader import ShardedLoader
from tune_sgd.data.position import Position
from tune_sgd.data.splitting import LocalBatch
from tune_sgd.distributed.communicator import Communicator
from tune_sgd.strategies.replication import has_batch_norm


def smallest_batch(models: Iterable[nn.Module]) -> int:
    """The fewest samples that a rank may train on. BatchNorm has no statistics of one."""
    return 2 if any(map(has_batch_norm, models)) else 1


class BatchCursor:
    """`draw` opens a batch, and `finish` counts it, so a checkpoint never skips an unused one."""

    def __init__(self, loader: ShardedLoader) -> None:
        self.loader = loader
        #: The batch that was drawn last, until `finish`.
        self.open: LocalBatch | None = None
        #: Whether the epoch has no further batch.
        self.is_used_up = False
        #: Each rank's weight for the open batch, if the ranks had to tell each other.
        self.weights: tuple[float, ...] = ()

    def draw(
        self,
        position: Position,
        comm: Communicator,
        weigh: Callable[[LocalBatch], float | None] | None = None,
    ) -> LocalBatch | None:
        """Collective. This rank's part of the next batch, or None at the epoch's end.

        `weigh` is shown the part first. If it returns a number, the ranks share theirs.
        """
        if self.is_used_up:
            return None
        loader = self.loader
        local = loader.next_batch(position.epoch, position.cursor)
        loader.check_alike(local, comm)
        if local is None and loader.per_rank:
            local = loader.padding_batch()
        weight = weigh(local) if weigh and local else None
        self.weights = ()
        if local and (loader.per_rank or weight is not None):
            ranks = comm.gather((weight, local.samples, local.last))
            self.weights, counts, ends = zip(*ranks, strict=True)
            local = local._replace(total=sum(counts), last=all(ends)) if any(counts) else None
        if local is None and not position.batch:
            raise loader.empty_error()
        self.open = local
        self.is_used_up = local is None or local.last
        return local

    def finish(self, position: Position) -> LocalBatch | None:
        """Moves the position past the open batch, if there is one, and returns that."""
        local = self.open
        self.open = None
        if local is not None:
            # A rank that has run out of its own data repeats its first batch.
            is_repeat = self.loader.per_rank and not local.samples
            position.end_batch(None if is_repeat else local.cursor)
        return local

    def reopen(self) -> None:
        """Call it after the position has been changed, as at an epoch's end or by a restore."""
        self.loader.close_epoch()
        self.open = None
        self.is_used_up = False

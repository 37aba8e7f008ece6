"""The iterators that operators loop over. They keep each step's books, whoever runs the loop."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from tune_sgd.errors import SettingsError
from tune_sgd.replica.batches import to_device
from tune_sgd.replica.data.feed import Feed
from tune_sgd.replica.data.pieces import Cursor, Piece
from tune_sgd.seeding import derive_seed, seed_all, step_seed

if TYPE_CHECKING:
    from tune_sgd.replica.run import Run


class Step(NamedTuple):
    """The batch that the operator is working on."""

    batch: Any = None
    size: int = 0
    #: The samples that count: 0 for a filler.
    samples: int = 0
    weight: float = 0.0
    #: The place of its global batch in the epoch.
    index: int = 0  # type: ignore[assignment]


class _Steps:
    def __init__(self, run: Run, feed: Feed, length: int | None) -> None:
        self._run = run
        self._feed = feed
        self.length = length
        #: The batches handed out and done, and the samples of this rank that counted.
        self.batches = 0
        self.samples = 0
        self._on_cpu = run.group.device.type == "cpu"
        self._weighing: str | None = None
        self._whole_data: Any = None

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        raise NotImplementedError

    def __len__(self) -> int:
        if self.length is None:
            raise TypeError("The length of a stream, or of data per rank, is not known in advance.")
        return self.length

    def __bool__(self) -> bool:
        return True

    def _present(self, piece: Piece, index: int) -> Step:
        run = self._run
        batch = piece.batch if self._on_cpu else to_device(piece.batch, run.group.device)
        if self._weighing is None:
            self._weighing = run.defaults.weighing(batch, self._whole_data)
        run.step = Step(batch, piece.size, piece.samples, piece.samples, index)
        if piece.samples and self._weighing != "samples":
            # Where the copy on the CPU will do, reading the weight waits for no device.
            weight = run.defaults.weight_of(batch if self._weighing == "shared" else piece.batch)
            run.step = Step(batch, piece.size, piece.samples, weight, index)
        return run.step


class TrainingSteps(_Steps):
    """The batches of one call of `train`: `num_steps` of them, or the rest of the epoch."""

    def __init__(self, run: Run, num_steps: int | None) -> None:
        position, feed = run.position, run.train_feed
        super().__init__(
            run, feed, num_steps or feed.count(position.epoch, position.cursor) or None
        )
        self._num_steps = num_steps
        # Searching it pays over an epoch, or where it can spare the ranks a round trip.
        if num_steps is None or run.group.size > 1:
            self._whole_data = feed.tensors
        self._ended = False
        self._open: tuple[Piece, bool, list[torch.Tensor]] | None = None

    def __next__(self) -> Any:
        self.finish_step()
        if self._ended:
            raise StopIteration
        run = self._run
        with run.timeline.span("data"), run.sync.autocast(False):
            while (step := self._take()) is None:
                # Nothing was left, as when a larger batch meets drop_last on a restore.
                if not run.position.batch:
                    raise self._feed.empty_error()
                run.end_epoch()
        group = run.group
        seed_all(step_seed(run.seed, run.position.global_step, group.rank), group.device)
        return step.batch

    def finish_step(self) -> None:
        """Counts the step on the batch that was last handed out."""
        if self._open is None:
            return
        (piece, ends_epoch, buffers), self._open = self._open, None
        run, position = self._run, self._run.position
        run.sync.end_step()
        if run.settings.micro_batch_size and not run.defaults.stepped:
            raise SettingsError(
                f"micro_batch_size={run.settings.micro_batch_size} has no effect, because the "
                "operator makes its own step. Override only compute_loss, or leave it out."
            )
        run.buffers.restore(buffers)
        run.buffers.share_after_step(run.group)
        if piece.samples or not self._feed.per_rank:
            position.cursor = piece.cursor
        position.global_step += 1
        position.batch += 1
        self.batches += 1
        self.samples += piece.samples
        run.schedule.tick("batch")
        if ends_epoch:
            run.end_epoch()
        self._ended = ends_epoch if self._num_steps is None else self.batches == self._num_steps

    def _take(self) -> Step | None:
        run, feed = self._run, self._feed
        piece = next(run.pieces(), None)
        feed.check_alike(piece, run.group)
        if piece is None:
            if not feed.per_rank:
                return None
            piece = feed.filler()
        step = self._present(piece, run.position.batch)
        share, ends_epoch = piece.samples / piece.total, piece.last
        if feed.per_rank or self._weighing == "shared":
            weights, counts, ends = zip(
                *run.group.gather((step.weight, piece.samples, piece.last)), strict=True
            )
            if not any(counts):
                return None
            share = step.weight / sum(weights) if any(weights) else piece.samples / sum(counts)
            ends_epoch = all(ends)
        elif step.weight != piece.samples and run.group.size > 1:
            raise SettingsError(
                "Some targets are -100, which the loss ignores, so the ranks' samples count "
                "unevenly. Override loss_weight(batch) to return (target != -100).sum()."
            )
        self._open = piece, ends_epoch, [] if piece.samples else run.buffers.copy()
        run.sync.begin_step(share)
        return step


class ValidationSteps(_Steps):
    """This rank's part of the first `num_steps` batches, or of all."""

    def __init__(self, run: Run, feed: Feed, num_steps: int | None) -> None:
        super().__init__(run, feed, feed.count_shares(num_steps))
        #: The global batches read, of which this rank may have had no share.
        self.seen = 0
        self._pieces = itertools.islice(feed.read(0, Cursor()), num_steps)

    def __next__(self) -> Any:
        run = self._run
        while True:
            with run.timeline.span("data"), run.sync.autocast(False):
                piece = next(self._pieces, None)
            self._feed.check_alike(piece, run.group)
            if piece is None:
                raise StopIteration
            self.seen += 1
            if piece.samples:
                break
        self.batches += 1
        self.samples += piece.samples
        step = self._present(piece, self.seen - 1)
        seed = derive_seed("validate", run.seed, step.index, run.group.rank)
        seed_all(seed, run.group.device)
        return step.batch

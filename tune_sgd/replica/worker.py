"""What a pool expects of the thing that works inside each replica's process."""

from __future__ import annotations

import io
from typing import Any

import torch

from tune_sgd import checkpoint
from tune_sgd.errors import CheckpointError
from tune_sgd.files import SeenFile
from tune_sgd.parcel import Parcel
from tune_sgd.settings import Plan
from tune_sgd.sync.group import Group
from tune_sgd.timeline import Span, Timeline

#: A checkpoint: a file that every rank has confirmed it sees, or the file's bytes.
Saved = SeenFile | bytes


class Worker:
    """It outlives runs. Every rank gets every call; rank 0's return value is the one reported."""

    def __init__(self, group: Group) -> None:
        self.group = group
        on_gpu = group.device.type == "cuda"
        self.timeline = Timeline(torch.cuda.synchronize) if on_gpu else Timeline()

    def build(self, plan: Plan, saved: Saved | None) -> None:
        """Replaces the run by a new one: what a fresh process would build, or else restore."""
        raise NotImplementedError

    def close(self) -> None:
        """Ends the run and frees what it holds."""
        raise NotImplementedError

    def attach(self, group: Group) -> None:
        """Takes a new group. If the ranks have changed, `build` comes next."""
        self.group = group

    def detach(self) -> None:
        """Drops every reference to the torch.distributed group."""

    def state(self, wanted: bool) -> dict[str, Any] | None:
        """The checkpoint's content. It need only be assembled where it is `wanted`."""
        raise NotImplementedError

    def progress(self) -> tuple[int, int | None] | None:
        """The batches done and due in the running call. Another thread asks."""
        return None

    def save(self, target: SeenFile | None, writer: int = 0) -> bytes | None:
        """Writes a checkpoint into `target` if the writing rank sees it, or else returns it."""
        state = self.state(wanted=self.group.rank == writer)
        if state is None:
            return None
        if target is not None and target.is_here():
            checkpoint.write(state, target.path)
            return None
        buffer = io.BytesIO()
        checkpoint.write(state, buffer)
        return buffer.getvalue()

    def call_function(self, function: Parcel) -> bytes:
        # Pickled here: Ray would take a returned generator for several results.
        return function.dumps(function.open()())

    def start_timeline(self) -> None:
        self.timeline.start()

    def stop_timeline(self) -> list[Span]:
        return self.timeline.stop()


def read_saved(saved: Saved, of_composer: bool = False) -> dict[str, Any]:
    state = checkpoint.read(saved.path if isinstance(saved, SeenFile) else saved)
    if ("composer" in state) != of_composer:
        raise CheckpointError(
            f"it was {'not ' * of_composer}saved by a Composer trial. load_model gives its weights"
        )
    return state

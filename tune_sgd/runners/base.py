"""`Runner`: what a pool needs of each kind of trial."""

import abc
import io
import tempfile
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import torch

from tune_sgd.checkpoint import file
from tune_sgd.distributed.communicator import Communicator
from tune_sgd.errors import CheckpointError
from tune_sgd.settings.spec import RunSpec
from tune_sgd.strategies.base import Strategy
from tune_sgd.strategies.fsdp import saving
from tune_sgd.training.inexact import inexact_layer
from tune_sgd.utils.files import SeenFile
from tune_sgd.utils.read_files import ReadFiles
from tune_sgd.utils.serialization import Serialized
from tune_sgd.utils.timeline import Timeline

#: A checkpoint: a file that every rank has confirmed it sees, or the file's bytes.
Saved = SeenFile | bytes
_S = TypeVar("_S")


class Runner(abc.ABC, Generic[_S]):
    """One rank's side of a kind of trial, whose settings are `_S`. It outlives runs.

    Every rank gets every call, in the same order, so any method may hold collectives.
    """

    #: The fields that it adds to a checkpoint. A framework has one, named after it.
    checkpoint_fields: ClassVar[tuple[str, ...]]

    def __init__(self, comm: Communicator) -> None:
        self.comm = comm
        self.files = ReadFiles()
        #: The current run's strategy, if the runner exchanges gradients through one.
        self.strategy: Strategy | None = None
        on_gpu = comm.device.type == "cuda"
        self.timeline = Timeline(torch.cuda.synchronize) if on_gpu else Timeline()

    @abc.abstractmethod
    def set_up(self, spec: RunSpec[_S], state: dict[str, Any] | None) -> None:
        """Builds a run as a fresh process would, and goes on from the checkpoint `state` if any."""

    @abc.abstractmethod
    def iterate(self) -> dict[str, Any]:
        """Trains up to the next result. Rank 0's is reported, and must hold "diverged"."""

    @abc.abstractmethod
    def state_dict(self, wanted: bool) -> dict[str, Any] | None:
        """A checkpoint's content. It need only be assembled on the rank where it is `wanted`."""

    @abc.abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Goes on from a checkpoint, with the current hyperparameters."""

    def tear_down(self) -> None:
        """Ends the run, if there is one, and frees what it holds. It must wait for no rank."""
        self.detach()
        self.strategy = None

    def detach(self) -> None:
        """Drops every reference to the torch.distributed group, which is about to be destroyed."""
        if self.strategy is not None:
            self.strategy.detach()

    def attach(self, comm: Communicator) -> None:
        """Takes a new group. If the ranks have changed, `set_up` comes next."""
        self.comm = comm
        if self.strategy is not None:
            self.strategy.attach(comm)

    def progress(self) -> tuple[int, int | None] | None:
        """The batches done and due in the running call. It is called from another thread."""
        return None

    def models(self) -> list[torch.nn.Module]:
        """The current run's models."""
        return [] if self.strategy is None else self.strategy.models

    def depends_on_ranks(self) -> str | None:
        """What makes the run learn otherwise on another number of ranks, after an iteration."""
        return inexact_layer(self.models())

    def loop_thread(self) -> int | None:
        """The id of the thread that runs the user's loop, if that is not the calling one."""
        return None

    def save(self, target: SeenFile | None, writer: int = 0) -> bytes | None:
        """Writes a checkpoint into `target` if the rank `writer` sees it, or else returns it."""
        state = self.state_dict(wanted=self.comm.rank == writer)
        if state is None:
            return None
        if target is not None and target.is_here():
            file.write(state, target.path)
            return None
        buffer = io.BytesIO()
        file.write(state, buffer)
        return buffer.getvalue()

    def save_shards(self, target: SeenFile) -> None:
        """As `save`, under strategy="fsdp". Only rank 0 needs to see the `target`."""
        state = self.state_dict(wanted=True)
        assert state is not None
        saving.write(state, target.path, self.comm)

    def export(self, beside: SeenFile | None) -> dict[str, bytes]:
        """Has `write_own_format` fill the folder of `beside`, or else returns the files by path."""
        if self.comm.rank == 0 and beside is not None and beside.is_here():
            self.write_own_format(Path(beside.path).parent)
            return {}
        with tempfile.TemporaryDirectory() as folder:
            self.write_own_format(Path(folder))
            files = filter(Path.is_file, Path(folder).rglob("*"))
            return {str(path.relative_to(folder)): path.read_bytes() for path in files}

    def write_own_format(self, folder: Path) -> None:
        """On rank 0, writes the model as its framework's own loader wants it."""

    def read(self, saved: Saved) -> dict[str, Any]:
        """A checkpoint's content, having checked that this kind of runner wrote it."""
        state = file.read(saved.path if isinstance(saved, SeenFile) else saved)
        shared = {file.FORMAT_KEY, *file.COMMON_FIELDS, *file.OPTIONAL_FIELDS}
        ours = self.checkpoint_fields
        theirs = list(state.keys() - shared)
        if set(ours).isdisjoint(theirs) and 1 in (len(ours), len(theirs)):
            verb, name = ("saved", theirs[0]) if len(theirs) == 1 else ("not saved", ours[0])
            raise CheckpointError(
                f"it was {verb} by a {name.title()} trial. load_model gives its weights"
            )
        file.require(state, ours)
        return state

    def files_read(self) -> dict[str, str]:
        """The checksums of the files that the user's code has read as its runs were built."""
        return self.files.checksums()

    def call_function(self, function: Serialized) -> bytes:
        # Pickled here: Ray would take a returned generator for several results.
        return function.dumps(function.load()())

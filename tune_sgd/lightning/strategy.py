"""The strategy and the cluster environment through which a Trainer joins this replica's group."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType
from typing import Any, Protocol

import torch

from tune_sgd.lightning.gathering import Gathering
from tune_sgd.lightning.internals import BARRIER_AFTER_SETUP
from tune_sgd.lightning.packages import subclass
from tune_sgd.training.gradients import GradientAverager
from tune_sgd.training.lockstep import Lockstep

#: A path that stands for the trial's own checkpoint, which Lightning never reads from a file.
IN_MEMORY = "the trial's checkpoint"
_REDUCTIONS: dict[str, Callable[..., torch.Tensor]] = {
    "sum": torch.sum,
    "max": torch.amax,
    "min": torch.amin,
    "product": torch.prod,
}


class Owner(Protocol):
    """What the strategy needs of the trial."""

    comm: Lockstep
    gradients: GradientAverager
    gathering: Gathering
    #: What `save_checkpoint(IN_MEMORY)` gave, or what `load_checkpoint` is to give.
    checkpoint: dict[str, Any]

    @property
    def world_size(self) -> int:
        """The ranks that the user's code can join now, for code that divides by their count."""

    def on_optimizers_built(self) -> None: ...
    def on_setup_hooks_done(self) -> None: ...
    def on_loss(self, loss: torch.Tensor) -> None: ...
    def whole_loss(self, closure: Callable[[], Any]) -> Any: ...
    def on_export(self, checkpoint: dict[str, Any]) -> None: ...
    def feed(self, loader: Any) -> Any: ...
    def on_restore(self) -> None: ...
    def acts_alone(self, call: str) -> bool:
        """Whether every rank has the whole data now, so that a collective should add nothing."""


def strategy_for(owner: Owner, package: ModuleType) -> Any:
    environment = subclass(ReplicaEnvironment, package, "plugins.ClusterEnvironment")(owner.comm)
    return subclass(ReplicaStrategy, package, "strategies.DDPStrategy")(owner, environment)


class ReplicaEnvironment:
    """A ClusterEnvironment that tells Lightning this replica's rank, and starts no process."""

    creates_processes_externally = True
    main_address = property(lambda _: os.getenv("MASTER_ADDR", ""))
    main_port = property(lambda _: int(os.getenv("MASTER_PORT", "0")))

    def __init__(self, comm: Lockstep) -> None:
        self._rank = comm.rank
        self._size = comm.size

    @staticmethod
    def detect() -> bool:
        return True

    def world_size(self) -> int:
        return self._size

    def global_rank(self) -> int:
        return self._rank

    def local_rank(self) -> int:
        return int(os.environ["LOCAL_RANK"]) if self._size > 1 else 0

    def node_rank(self) -> int:
        return int(os.environ["NODE_RANK"]) if self._size > 1 else 0

    def set_world_size(self, size: int) -> None:
        """Does nothing: Lightning works out `size` from `devices`, which is always 1 here."""

    def set_global_rank(self, rank: int) -> None:
        """Does nothing, like `set_world_size`."""


class ReplicaStrategy:
    """A DDPStrategy without DDP. It uses the trial's collectives, which notice a lost rank."""

    #: The trial restores optimizers and schedulers, under the current hyperparameters.
    lightning_restore_optimizer = False

    def __init__(self, owner: Owner, environment: Any) -> None:
        self._owner = owner
        self._comm = owner.comm
        self._base.__init__(cluster_environment=environment)

    @property
    def _base(self) -> Any:
        return super()

    @property
    def root_device(self) -> torch.device:
        return self._comm.device

    @property
    def world_size(self) -> int:
        return self._owner.world_size

    def setup_distributed(self) -> None:
        self._base.set_world_ranks()

    def configure_ddp(self) -> None:
        """Does nothing, since the trial averages the gradients."""

    def teardown(self) -> None:
        """Does nothing. Lightning would copy the model and the optimizers to the host."""

    def setup(self, trainer: Any) -> None:
        self._base.setup(trainer)
        self._owner.on_optimizers_built()

    def process_dataloader(self, dataloader: Any) -> Any:
        return self._owner.feed(dataloader)

    def backward(self, closure_loss: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        self._owner.on_loss(closure_loss)
        return self._base.backward(closure_loss, *args, **kwargs)

    def optimizer_step(self, optimizer: Any, closure: Any, *args: Any, **kwargs: Any) -> Any:
        if self._comm.size > 1:
            closure = functools.partial(self._owner.whole_loss, closure)
        return self._base.optimizer_step(optimizer, closure, *args, **kwargs)

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        self._owner.gradients.no_sync = True
        try:
            yield
        finally:
            self._owner.gradients.no_sync = False

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, **kwargs: Any) -> None:
        if filepath == IN_MEMORY:
            self._owner.checkpoint = checkpoint
        else:
            self._owner.on_export(checkpoint)
            self._base.save_checkpoint(checkpoint, filepath, **kwargs)

    def load_checkpoint(self, checkpoint_path: Any, **kwargs: Any) -> Any:
        if checkpoint_path != IN_MEMORY:
            return self._base.load_checkpoint(checkpoint_path, **kwargs)
        checkpoint = self._owner.checkpoint
        self._owner.checkpoint = {}
        return checkpoint

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        self._owner.on_restore()

    def barrier(self, name: str | None = None) -> None:
        self._gather("barrier", None)
        if name == BARRIER_AFTER_SETUP:
            self._owner.on_setup_hooks_done()

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        ranks = self._gather("broadcast", obj if self._comm.rank == src else None)
        return obj if self._comm.rank == src else ranks[src]

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        votes: list[bool] = self._gather("reduce_boolean_decision", bool(decision))
        return min(votes) if all else max(votes)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not isinstance(tensor, torch.Tensor) or self._owner.acts_alone("reduce"):
            return tensor
        rows = torch.stack(self._gather("reduce", tensor.detach().cpu()))
        name = str(getattr(reduce_op, "name", reduce_op or "sum")).lower()
        is_mean = name in ("mean", "avg")
        reduced = rows.sum(0) / len(rows) if is_mean else _REDUCTIONS[name](rows, 0)
        return reduced.to(tensor.device)

    def all_gather(self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> Any:
        if self._owner.acts_alone("all_gather") or self._comm.size == 1:
            return self._owner.gathering.alone(tensor)
        return self._owner.gathering.of_all_ranks(tensor, sync_grads)

    def _gather(self, call: str, value: Any) -> list[Any]:
        self._owner.acts_alone(call)  # Raises if the ranks are on different validation batches.
        return self._comm.at(f"{call}()").gather(value)

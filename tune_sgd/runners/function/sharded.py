"""strategy="fsdp" for a loop of the user's."""

from tune_sgd.distributed.communicator import Communicator
from tune_sgd.strategies.after_backward import AfterBackwardStrategy
from tune_sgd.strategies.fsdp.exchange import ServingCommunicator
from tune_sgd.strategies.fsdp.strategy import FSDPStrategy
from tune_sgd.training.lockstep import Lockstep


class ShardedLoopStrategy(FSDPStrategy, AfterBackwardStrategy):
    """Its `comm` is the loop's `Lockstep`, which reaches the other ranks through the server."""

    comm: Lockstep

    def attach(self, comm: Communicator) -> None:
        super().attach(comm)
        self.comm.group = self._server

    def _serve(self) -> ServingCommunicator:
        assert self.comm.group is not None
        server = ServingCommunicator(self.comm.group)
        self.comm.group = server
        return server

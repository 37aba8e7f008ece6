"""An embedding with `max_norm` shrinks the rows that it looks up, so on one rank only."""

from collections.abc import Sequence

import torch
from torch import nn

from tune_sgd.distributed.communicator import Communicator
from tune_sgd.errors import SettingsError
from tune_sgd.utils import dtensors


class BoundedTables:
    """The weights of the models' embeddings that have a `max_norm`."""

    def __init__(self, models: Sequence[nn.Module]) -> None:
        modules = list(nn.ModuleList(models).modules())
        tables = [each for each in modules if isinstance(each, nn.Embedding | nn.EmbeddingBag)]
        self._bounded = [each for each in tables if each.max_norm is not None]
        others = (each for each in modules if each not in self._bounded)
        weights = {each.weight for each in self._bounded}
        self._is_tied = any(p in weights for each in others for p in each.parameters(False))

    def share(self, comm: Communicator) -> None:
        """Collective. Every rank takes the rows that any has shrunk. It must precede an update."""
        for table in self._bounded if comm.size > 1 else ():
            self._check(table)
            weight = table.weight.data
            norms = weight.new_zeros(comm.size, len(weight), dtype=torch.float64)
            norms[comm.rank] = torch.linalg.vector_norm(weight, dim=1, dtype=torch.float64)
            comm.gather(None)  # Ranks that are out of step meet here.
            norms = comm.total(norms)
            least, owners = norms.min(0)
            (rows,) = (least < norms.amax(0)).nonzero(as_tuple=True)
            if len(rows):
                weight[rows] = comm.total(weight[rows] * (owners[rows] == comm.rank)[:, None])

    def _check(self, table: nn.Embedding | nn.EmbeddingBag) -> None:
        if self._is_tied:
            cause = "its weight is tied to another layer, which would see other rows on each rank"
        elif dtensors.is_sharded(table.weight):
            cause = "strategy='fsdp' gives it only a copy of its weight"
        else:
            return
        raise SettingsError(
            f"An embedding with max_norm changes the rows that it looks up, but {cause}. Leave out "
            "max_norm, and bound the rows after each optimizer.step()."
        )

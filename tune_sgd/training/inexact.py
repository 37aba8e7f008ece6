"""Finding the layers whose results depend on how a batch is cut among the ranks."""

from collections.abc import Sequence

from torch import nn
from torch.ao.quantization import ObserverBase
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd


def inexact_layer(models: Sequence[nn.Module]) -> str | None:
    """Describes the first layer with batch statistics or random numbers, if there is one."""
    for layer in nn.ModuleList(models).modules():
        name = type(layer).__name__
        if isinstance(layer, _BatchNorm | ObserverBase) and not isinstance(layer, nn.SyncBatchNorm):
            return f"batch statistics ({name})"
        rate = layer.p if isinstance(layer, _DropoutNd) else getattr(layer, "dropout", None)
        if (isinstance(rate, float) and rate > 0) or isinstance(layer, nn.RReLU):
            return f"a random layer ({name})"
    return None

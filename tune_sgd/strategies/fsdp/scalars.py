"""Makes a number that is computed from sharded tensors, such as a norm, a plain tensor.

torch leaves each rank with a partial value. `item()` would then be silently wrong, and a weight
penalty could not be added to a loss.
"""

import functools
import weakref
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.nn.utils import clip_grad

from tune_sgd.errors import SettingsError
from tune_sgd.strategies.fsdp.exchange import ServingCommunicator
from tune_sgd.utils import dtensors

#: The communicator of this process's sharded run. With no such run, DTensors behave as usual.
_servers: weakref.WeakSet[ServingCommunicator] = weakref.WeakSet()


def join_through(server: ServingCommunicator) -> None:
    _install()
    _servers.clear()
    _servers.add(server)


def lacks_torchs_gather(server: ServingCommunicator) -> bool:
    """As when the ranks share a GPU."""
    return server.backend == "gloo" and server.device.type != "cpu"


@functools.cache
def _install() -> None:
    def total_norm(*args: Any, **kwargs: Any) -> Any:
        # Joins the total norm in one exchange, instead of one for each parameter.
        return _call(DTensor, of_shards, (), args, kwargs)

    def full_tensor(tensor: DTensor, **options: Any) -> torch.Tensor:
        # torch's own would kill the process.
        is_by_rows = [each.is_shard(0) for each in tensor.placements] == [True]
        if is_by_rows and any(map(lacks_torchs_gather, _servers)):
            return dtensors.whole(tensor)
        return torchs_full_tensor(tensor, **options)

    torchs_full_tensor = DTensor.full_tensor
    DTensor.full_tensor = full_tensor  # type: ignore[method-assign,assignment]
    of_shards = clip_grad._get_total_norm
    clip_grad._get_total_norm = total_norm
    DTensor.__torch_function__ = classmethod(_call)  # type: ignore[assignment]


def _call(cls: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    server = next((each for each in _servers if each.group is not None), None)
    if server and function is torch.Tensor.__reduce_ex__:
        raise SettingsError(
            "A sharded tensor cannot be saved or sent, since this rank holds only some of its "
            "rows. Use the trial's checkpoint, or call full_tensor() on every rank first."
        )
    with torch._C.DisableTorchFunctionSubclass():
        result = function(*args, **(kwargs or {}))
        if server and isinstance(result, DTensor) and not result.ndim:
            server.meet_for_scalar()
            return result.full_tensor()
    return result

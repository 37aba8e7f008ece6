"""`checkpoint_frozen=False`: leaving out the frozen weights that the creator will build again."""

import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from tune_sgd.utils import dtensors

#: In a model's saved weights, the digest of each weight that was left out, by its name.
KEY = "tune_sgd_frozen"
Digests = Mapping[str, int]


def digests_of(state: Mapping[str, Any]) -> dict[str, int]:
    """A checksum of each parameter in a `state_dict(keep_vars=True)`. Collective under FSDP."""
    plain = {
        name: value
        for name, value in state.items()
        if (issubclass(type(value), nn.Parameter) and value.layout == torch.strided)
        or dtensors.is_sharded(value)
    }
    # Tied weights are read once.
    by_tensor = {each: _digest(dtensors.whole(each)) for each in dict.fromkeys(plain.values())}
    return {name: by_tensor[parameter] for name, parameter in plain.items()}


def without_backbone(state: Mapping[str, Any], built: Digests) -> dict[str, Any]:
    """`state` with digests in place of the weights that are frozen and still as `built`."""
    # Compares values, since a frozen weight may have trained earlier, or be a moving average.
    frozen = {k: v for k, v in state.items() if k in built and not getattr(v, "requires_grad", 1)}
    left_out = {name: now for name, now in digests_of(frozen).items() if now == built[name]}
    kept = {name: value for name, value in state.items() if name not in left_out}
    return kept | {KEY: left_out} if left_out else kept


def differing(state: Mapping[str, Any], saved: Mapping[str, Any]) -> list[str]:
    """The weights that `saved` leaves out, and that have other values in `state`."""
    left_out = saved.get(KEY, {})
    now = digests_of({name: state[name] for name in left_out if name in state})
    return [name for name, digest in left_out.items() if now.get(name) != digest]


def _digest(tensor: torch.Tensor) -> int:
    values = tensor.data.cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return zlib.crc32(values.data, zlib.crc32(f"{tensor.dtype} {tuple(tensor.shape)}".encode()))

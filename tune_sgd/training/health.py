"""Checks on the weights after a call: that they are finite, and the same on every rank."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from tune_sgd.errors import SettingsError
from tune_sgd.utils import dtensors


def _trainable(models: Sequence[nn.Module]) -> dict[str, torch.Tensor]:
    return {
        f"{name} of model {index}" if len(models) > 1 else name: dtensors.local(parameter)
        for index, model in enumerate(models)
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }


def weight_norms(models: Sequence[nn.Module]) -> bytes:
    """One float32 for each trainable parameter: NaN if it is not finite."""
    parameters = list(_trainable(models).values())
    if not parameters:
        return b""
    norms = torch.stack([torch.linalg.vector_norm(p).float() for p in parameters]).cpu().numpy()
    for index in np.flatnonzero(np.isinf(norms)):
        # A norm can overflow while the weights do not.
        norms[index] = np.inf if parameters[index].isfinite().all() else np.nan
    return norms.tobytes()


def weights_are_finite(ranks: Sequence[bytes], models: Sequence[nn.Module]) -> bool:
    """Judges every rank's `weight_norms`, and raises if the ranks have drifted apart."""
    norms = np.stack([np.frombuffer(rank, dtype=np.float32) for rank in ranks])
    if np.isnan(norms).any():
        return False
    if any(map(dtensors.is_sharded, nn.ModuleList(models).parameters())):
        return True
    # Not exact equality: hosts with different processors may round an update differently.
    apart = ~np.isclose(norms, norms[0], rtol=1e-5, atol=1e-9).all(axis=0)
    if apart.any():
        name = list(_trainable(models))[apart.argmax()]
        raise SettingsError(
            f"The ranks no longer have the same weights, starting with {name}. Your code must "
            "change them only through gradients from backward(), call the model again before "
            "each further backward(), and treat every rank alike."
        )
    return True


@contextmanager
def zeroed_weights(models: Sequence[nn.Module]) -> Iterator[None]:
    """Lets a diverged model run without feeding NaN to the user's metrics, which may raise."""
    together = nn.ModuleList(models)
    broken = [b for b in together.buffers() if b.is_floating_point() and not b.isfinite().all()]
    tensors = [*(p for p in together.parameters() if p.requires_grad), *broken]
    originals = [dtensors.local(tensor).clone() for tensor in tensors]
    for tensor in tensors:
        dtensors.local(tensor).zero_()
    try:
        yield
    finally:
        for tensor, original in zip(tensors, originals, strict=True):
            dtensors.local(tensor).copy_(original)

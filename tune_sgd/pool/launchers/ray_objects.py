"""Sending large serialized values through Ray's object store, once for all replicas."""

import pickle
import weakref
from typing import Any

import numpy as np
import ray
import ray.cloudpickle

from tune_sgd.utils.serialization import ModulesByName, Serialized

_INLINE_BYTES = 100_000
_originals: weakref.WeakValueDictionary[str, "RaySerialized"] = weakref.WeakValueDictionary()


class _RayPickler(ModulesByName, ray.cloudpickle.Pickler):
    """Ray's pickler can also take the object references and actors that a creator captures."""


class RaySerialized(Serialized):
    """If it is large and Ray is running, it is pickled as a reference to its bytes."""

    _pickler = _RayPickler

    def load(self) -> Any:
        stored = isinstance(self.payload, ray.ObjectRef)
        return pickle.loads(ray.get(self.payload) if stored else self.payload)

    def __reduce__(self) -> tuple[Any, ...]:
        payload = self.payload
        if isinstance(payload, bytes) and len(payload) > _INLINE_BYTES and ray.is_initialized():
            _originals[self.digest] = self
            # A reference is good only in the Ray that made it.
            context = ray.get_runtime_context()
            owner = (context.get_node_id(), context.get_job_id())
            if vars(self).get("owner") != owner:
                # As an array, which replicas read in place.
                vars(self).update(owner=owner, ref=ray.put(np.frombuffer(payload, np.uint8)))
            payload = vars(self)["ref"]
        return _arrive, (self.digest, payload)


def _arrive(digest: str, payload: Any) -> RaySerialized:
    # Tune unpickles a trainable's class where it was made, which overwrites its attributes. The
    # bytes must survive that, for the next Ray that this process starts.
    return _originals.get(digest) or RaySerialized(digest, payload)

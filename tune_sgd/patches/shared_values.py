"""Small values that all processes of a Ray cluster share, in Ray's own key-value store."""

import pickle
from typing import Any

from tune_sgd.patches.changes import refusing_if_changed

_NAMESPACE = b"tune_sgd"


def put(key: str, value: Any, overwrite: bool = True) -> bool:
    """Returns whether the key is new. Of several processes that try at once, one gets True."""
    return not _call("put", key, pickle.dumps(value), overwrite=overwrite)


def get(key: str) -> Any:
    """None if there is no such key."""
    stored = _call("get", key)
    return None if stored is None else pickle.loads(stored)


def _call(name: str, key: str, *args: Any, **kwargs: Any) -> Any:
    with refusing_if_changed("the driver cannot tell its trials of the sweep"):
        from ray.experimental import internal_kv

        function = getattr(internal_kv, f"_internal_kv_{name}")
        return function(key.encode(), *args, namespace=_NAMESPACE, **kwargs)

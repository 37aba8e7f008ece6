"""Converting values to and from the types that `torch.load(weights_only=True)` accepts.

A value of another type is stored as the tuple `(TAG, kind, ...)`, which can also be a dict's key.
"""

import collections
import contextlib
import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from tune_sgd.errors import CheckpointError, warn
from tune_sgd.utils import dtensors
from tune_sgd.utils.configs import AttrDict, has_attribute_access, is_library_list

TAG = "tune_sgd_type"
_ARRAY_KEY = "tune_sgd_ndarray"
_SCALARS = (type(None), bool, int, float, str)
_NATIVE = (bytes, complex, torch.dtype, torch.device, torch.Size)
_DICTS = (dict, collections.OrderedDict, collections.Counter)
_FACTORIES = {kind.__name__: kind for kind in (bool, int, float, str, list, set, *_DICTS)}


def encode(value: Any, where: str, exact: bool = False) -> Any:
    """`value` in the types that a checkpoint can hold, on the CPU. `where` names it in an error.

    With `exact` it also keeps whether a tensor was on a GPU or needed a gradient, and tells
    NumPy's float64 from Python's float.
    """
    kind = type(value)
    if kind is bytes and not value:
        return TAG, "bytes"  # Pickled in a way that torch refuses to read.
    if kind in _SCALARS or kind in _NATIVE:
        return value
    if isinstance(value, np.generic) and value.dtype.kind in "biufcU":
        is_plain = kind is np.float64 and not exact
        return value.item() if is_plain else (TAG, "numpy", value.dtype.str, value.item())
    if dtensors.is_sharded(value):
        if exact:
            raise CheckpointError(
                f"{where} is a tensor that strategy='fsdp' has sharded. Keep its full_tensor(), or "
                "keep a copy of the weights in a second model"
            )
        return value.detach()
    if isinstance(value, torch.Tensor):
        form = not value.is_cpu, value.requires_grad, isinstance(value, nn.Parameter)
        stored = value.detach().cpu()
        return (TAG, "tensor", stored, *form) if exact and any(form) else stored
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return {_ARRAY_KEY: torch.from_numpy(value.copy())}
    if isinstance(value, Mapping):
        items = {
            encode(key, where, exact): encode(item, f"{where}[{key!r}]", exact)
            for key, item in value.items()
        }
        if kind in _DICTS:
            return kind(items)
        factory = getattr(value, "default_factory", None)
        if kind is collections.defaultdict and factory in _FACTORIES.values():
            return TAG, "defaultdict", items, factory.__name__  # type: ignore[union-attr]
        return TAG, "subclass", items, kind.__name__
    for base in (list, tuple, set, frozenset, collections.deque):
        if isinstance(value, base):
            parts = tuple(encode(item, f"an item of {where}", exact) for item in value)
            if kind in (list, tuple, set):
                return kind(parts)
            if hasattr(value, "_fields"):
                return TAG, "namedtuple", parts, kind.__name__, value._fields
            if kind is base:
                return TAG, base.__name__, parts, getattr(value, "maxlen", None)
            return TAG, "subclass", encode(base(value), where, exact), kind.__name__
    raise CheckpointError(
        f"{where} is a {kind.__name__}, which a checkpoint cannot hold. Use tensors, arrays, "
        "numbers and strings, in lists and dicts."
    )


def decode(value: Any, like: Any = None) -> Any:
    """Undoes `encode`. Tensors are copied, so that nothing keeps the file mapped.

    A file names no code, so the user's own classes are taken from `like`, a value of the same form.
    """
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, dict):
        if _ARRAY_KEY in value:
            return value[_ARRAY_KEY].numpy().copy()
        items = ((decode(key), item) for key, item in value.items())
        return type(value)({key: decode(item, _part(like, key)) for key, item in items})
    if _is_tagged(value):
        return _decode_tagged(like, *value[1:])
    if type(value) in (list, tuple, set):
        return type(value)(decode(item, _part(like, n)) for n, item in enumerate(value))
    return value


def has_tags(value: Any, kind: str) -> bool:
    """Whether an encoded value holds a tagged value of this kind, at any depth."""
    if _is_tagged(value) and value[1] == kind:
        return True
    parts = [*value, *value.values()] if isinstance(value, dict) else value
    return isinstance(parts, list | tuple | set) and any(has_tags(each, kind) for each in parts)


def _is_tagged(value: Any) -> bool:
    return type(value) is tuple and len(value) > 1 and type(value[0]) is str and value[0] == TAG


def _part(like: Any, key: Any) -> Any:
    """The item of `like` under `key`, or else a sibling that is probably of the same class."""
    if isinstance(like, Mapping) and key in like:
        return like[key]
    if isinstance(like, collections.defaultdict) and like.default_factory:
        return like.default_factory() if not like else next(iter(like.values()))
    is_list = isinstance(like, list | tuple) and like and isinstance(key, int)
    return like[min(key, len(like) - 1)] if is_list else None


def _decode_tagged(like: Any, kind: str, content: Any = None, *form: Any) -> Any:
    if kind == "numpy":
        return np.dtype(content).type(form[0])
    if kind == "tensor":
        on_gpu, requires_grad, is_parameter = form
        tensor = content.to("cuda" if on_gpu and torch.cuda.is_initialized() else "cpu", copy=True)
        if is_parameter:
            return nn.Parameter(tensor, requires_grad)
        return tensor.requires_grad_(requires_grad)
    content = decode(content, like)
    if kind == "namedtuple":
        known = (each for each in tuple.__subclasses__() if getattr(each, "_fields", 0) == form[1])
        classes = [each for each in (type(like), *known) if each.__name__ == form[0]]
        return tuple.__new__(classes[0] if classes else collections.namedtuple(*form), content)
    if kind == "subclass":
        return _as_subclass(content, like, form[0])
    return {
        "bytes": lambda: b"",
        "defaultdict": lambda: collections.defaultdict(_FACTORIES[form[0]], content),
        "frozenset": lambda: frozenset(content),
        "deque": lambda: collections.deque(content, form[0]),
        "attributes": lambda: AttrDict(content),
    }[kind]()


def _as_subclass(content: Any, like: Any, name: str) -> Any:
    if type(like).__name__ == name:
        if isinstance(like, tuple | frozenset):
            base: Any = tuple if isinstance(like, tuple) else frozenset
            return base.__new__(type(like), content)
        with contextlib.suppress(AttributeError, TypeError):  # The class may be read-only.
            clone = copy.copy(like)
            clone.clear()
            if isinstance(content, dict):
                for key, item in content.items():
                    clone[key] = item
            else:
                (clone.update if isinstance(content, set) else clone.extend)(content)
            return clone
    warn(
        f"A {name} in a saved state_dict() comes back as a plain {type(content).__name__}, because "
        "the new run's state has none in its place to take the type from. Create one in setup."
    )
    return content


def split_config(config: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """The hyperparameters that a checkpoint keeps, and the names of those that it cannot."""
    kept = {}
    omitted = []
    for key, value in config.items():
        try:
            kept[_encode_config(key)] = _encode_config(value)
        except CheckpointError:
            omitted.append(str(key))
    return kept, omitted


def _encode_config(value: Any) -> Any:
    if isinstance(value, np.generic):
        return _encode_config(value.item())
    if isinstance(value, Mapping):
        items = {_encode_config(key): _encode_config(item) for key, item in value.items()}
        return (TAG, "attributes", items) if has_attribute_access(value) else items
    if isinstance(value, tuple) and (fields := getattr(value, "_fields", None)):
        return TAG, "namedtuple", _encode_config((*value,)), type(value).__name__, fields
    for kind in (list, tuple, set):
        if isinstance(value, kind) or is_library_list(value):
            return kind(map(_encode_config, value))
    if type(value) in _SCALARS or type(value) in _NATIVE:
        return encode(value, "")
    raise CheckpointError("It is no plain value.")

"""Users' objects as bytes, so that a coordinator can pass them on without importing them."""

import hashlib
import importlib
import io
import pickle
import sys
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, ClassVar

import cloudpickle

from tune_sgd.errors import SettingsError


class ModulesByName:
    """A mixin that lets cloudpickle take Python modules of a `ModuleType` subclass, as torch has.

    Without it, a script's function that merely names `torch.backends.cudnn`, or both
    `torch.distributed` and `self.config`, cannot be pickled.
    """

    def reducer_override(self, value: Any) -> Any:
        is_odd_module = type(value) is not ModuleType and issubclass(type(value), ModuleType)
        if is_odd_module and sys.modules.get(name := value.__name__) is value:
            return importlib.import_module, (name,)
        return super().reducer_override(value)  # type: ignore[misc]


class _CloudPickler(ModulesByName, cloudpickle.Pickler):
    pass


class _CpuUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch.storage", "_load_from_bytes"):
            return _storage_on_cpu
        return super().find_class(module, name)


def _storage_on_cpu(content: bytes) -> Any:
    import torch

    return torch.load(io.BytesIO(content), map_location="cpu", weights_only=False)


def load_on_cpu(payload: bytes) -> Any:
    """Unpickles a replica's result with its tensors on the CPU. The driver may have no GPU."""
    return _CpuUnpickler(io.BytesIO(payload)).load()


@dataclass(frozen=True)
class Serialized:
    """A pickled value. Each `load` gives a new copy, so no trial sees what another changed."""

    digest: str
    #: The bytes, or a reference to them in Ray's object store.
    payload: Any = field(compare=False)
    _pickler: ClassVar[Any] = _CloudPickler

    @classmethod
    def dumps(cls, value: Any) -> bytes:
        buffer = io.BytesIO()
        cls._pickler(buffer).dump(value)
        return buffer.getvalue()

    @classmethod
    def of(cls, value: Any, name: str) -> "Serialized":
        try:
            payload = cls.dumps(value)
        except Exception as error:
            raise SettingsError(
                f"{_culprit(cls, value, name)} cannot be pickled, so it cannot reach the replicas "
                f"({error}). Create open files, locks and connections inside the function "
                "instead of capturing them."
            ) from error
        return cls(hashlib.sha256(payload).hexdigest(), payload)

    def load(self) -> Any:
        return pickle.loads(self.payload)


def _culprit(kind: type[Serialized], value: Any, name: str) -> str:
    """Names the entry of a dict that cannot be pickled, or else the whole value."""
    for key, item in value.items() if isinstance(value, dict) else ():
        try:
            kind.dumps(item)
        except Exception:
            return f"{key} in {name}"
    return name

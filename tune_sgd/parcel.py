"""Users' objects as opaque bytes, so that they cross a process without being imported there."""

from __future__ import annotations

import hashlib
import pickle
from dataclasses import dataclass
from typing import Any

import cloudpickle

from tune_sgd.errors import SettingsError


@dataclass(frozen=True)
class Parcel:
    """A pickled value. Each `open` gives a new copy, so no trial sees what another changed."""

    digest: str
    #: The bytes, or the pool's stand-in for them while they travel.
    payload: Any

    @staticmethod
    def dumps(value: Any) -> bytes:
        return bytes(cloudpickle.dumps(value))

    @classmethod
    def of(cls, value: Any, name: str) -> Parcel:
        try:
            payload = cls.dumps(value)
        except Exception as error:
            raise SettingsError(
                f"{_culprit(cls, value, name)} cannot be pickled, so it cannot reach the replicas "
                f"({error}). Create open files, locks and connections inside the function "
                "instead of capturing them."
            ) from error
        return cls(hashlib.sha256(payload).hexdigest(), payload)

    def open(self) -> Any:
        return pickle.loads(self.payload)


def _culprit(kind: type[Parcel], value: Any, name: str) -> str:
    for key, item in value.items() if isinstance(value, dict) else ():
        try:
            kind.dumps(item)
        except Exception:
            return f"{key} in {name}"
    return name

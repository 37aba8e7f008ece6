"""A config that notes which of its keys the user's code reads."""

import os
import sys
from dataclasses import dataclass, field
from typing import Any

from tune_sgd.utils.configs import AttrDict, Path, as_mapping

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep


@dataclass
class ConfigReads:
    """Each entry is the path of keys that leads to a value."""

    #: What was asked for by name, and was there or was not.
    found: set[Path] = field(default_factory=set)
    missing: set[Path] = field(default_factory=set)
    #: The groups that were read as a whole, as by `f(**config)`. The config itself is `()`.
    whole: set[Path] = field(default_factory=set)

    def covers(self, path: Path) -> bool:
        return path in self.found or any(path[:depth] in self.whole for depth in range(len(path)))

    def update(self, other: "ConfigReads") -> None:
        self.found |= other.found
        self.missing |= other.missing
        self.whole |= other.whole


def watched(config: Any, reads: ConfigReads, path: Path = ()) -> Any:
    """A copy of `config` whose groups add to `reads`."""
    if type(config) not in (dict, AttrDict):
        if as_mapping(config) is not None:
            reads.whole.add(path)  # A group of another class cannot be watched.
        return config
    kind = _Watched if type(config) is dict else _WatchedAttrDict
    group = kind({key: watched(value, reads, (*path, key)) for key, value in config.items()})
    group._reads = reads
    group._path = path
    return group


class _Watched(dict[Any, Any]):
    # Slots, since code tells a config library's group by its `__dict__`.
    __slots__ = ("_path", "_reads")
    _path: Path
    _reads: ConfigReads

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        # A copy notes nothing, so whoever makes one may read it all.
        if hasattr(self, "_reads") and not _is_our_call():
            self._reads.whole.add(self._path)
        return AttrDict if isinstance(self, AttrDict) else dict, (dict(dict.items(self)),)


class _WatchedAttrDict(_Watched, AttrDict):
    def __getattr__(self, name: str) -> Any:
        return self.get(name) if dict.__contains__(self, name) else super().__getattr__(name)


def _is_our_call() -> bool:
    return sys._getframe(2).f_code.co_filename.startswith(_PACKAGE)


def _watch(name: str, is_whole: bool) -> None:
    method = getattr(dict, name)

    def noting(self: _Watched, *args: Any) -> Any:
        # Code may have made a group of its own, by `type(config)(...)`.
        reads = getattr(self, "_reads", None)
        # This package copies configs, but asks for a hyperparameter only by `get`.
        if reads is not None and (name == "get" or not _is_our_call()):
            if is_whole:
                reads.whole.add(self._path)
            else:
                is_there = dict.__contains__(self, args[0])
                (reads.found if is_there else reads.missing).add((*self._path, args[0]))
        return method(self, *args)

    setattr(_Watched, name, noting)


for _name in ("__getitem__", "__contains__", "get", "pop", "setdefault"):
    _watch(_name, is_whole=False)
for _name in ("keys", "values", "items", "copy", "__iter__", "__or__"):
    _watch(_name, is_whole=True)

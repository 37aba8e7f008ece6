"""The files that a rehearsal writes outside its own folder: noting them, and taking them back."""

import builtins
import contextlib
import functools
import importlib
import io
import os
import shutil
import sys
import tempfile
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch

from tune_sgd.runners.rehearsal.notes import Written
from tune_sgd.training.user_code import user_line
from tune_sgd.utils import rehearsal
from tune_sgd.utils.wrapping import replaced

_MODEL_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".onnx")
_EVENT_FILE = "events.out.tfevents"
_CHECKSUM_BYTES = 1 << 24


class Writes:
    """Serves all runs of one check. Libraries' caches, and what is appended to, are left alone."""

    def __init__(self, scratch: str) -> None:
        self._scratch = scratch
        self._start_ns = time.time_ns()
        self._process = os.getpid()
        cache = os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache"
        caches = os.getenv("HF_HOME"), os.getenv("TORCH_HOME"), cache
        libraries = [each for each in sys.path if each.endswith("-packages")]
        folders = filter(None, [scratch, "/dev", "/proc", "/sys", *caches, *libraries])
        self._exempt = tuple(os.path.realpath(folder) + os.sep for folder in folders)
        #: The files that were not there before, each with whether to remove it in the end.
        self._created: dict[str, bool] = {}
        #: For each file that was there and has been replaced, its copy.
        self._copies: dict[str, str] = {}
        self._earlier_runs: set[str] = set()
        self._written: dict[str, Written] = {}
        self._read_back: set[str] = set()
        self._is_noting = False

    def watch(self, stack: contextlib.ExitStack) -> None:
        """Begins a run, which lasts until `stack` is closed."""
        self._earlier_runs |= self._written.keys()
        self._written = {}
        self._read_back = set()
        # File times come from a clock that lags by a few milliseconds.
        self._run_start_ns = time.time_ns() - 10_000_000
        for owner in (builtins, io):
            stack.enter_context(replaced(owner, "open", self._noting(owner.open, self._on_open)))
        for name in ("rename", "replace"):
            stack.enter_context(replaced(os, name, self._noting(getattr(os, name), self._on_move)))
        # These two write without Python's `open`.
        savers: list[Any] = [(torch.serialization, "_open_zipfile_writer", self._on_torch_save)]
        with contextlib.suppress(ImportError):
            safetensors = importlib.import_module("safetensors.torch")
            savers.append((safetensors, "serialize_file", self._on_safetensors_save))
        for module, name, note in savers:
            stack.enter_context(replaced(module, name, self._noting(getattr(module, name), note)))

    def take(self) -> tuple[dict[str, Written], set[str]]:
        """After a run: the files that it has written, and those that it has read back."""
        read_back = set(self._read_back)
        written = self._written.items()
        return {path: each._replace(checksum=_checksum(path)) for path, each in written}, read_back

    def undo(self) -> None:
        """Puts back what was replaced, and removes the models and arrays that were made."""
        # Code that keeps a file open from one trial to the next would lose what it writes later.
        kept = {file.path for file in psutil.Process().open_files()}
        for path, copy in self._copies.items():
            if path not in kept:
                with contextlib.suppress(FileNotFoundError):  # The code has removed its folder.
                    shutil.move(copy, path)
        for path, is_output in self._created.items():
            if is_output and path not in kept:
                Path(path).unlink(missing_ok=True)

    def _noting(self, function: Callable[..., Any], note: Callable[..., None]) -> Any:
        @functools.wraps(function)
        def noting(*args: Any, **kwargs: Any) -> Any:
            # A module that is imported now may keep this function for good.
            if rehearsal.running and not self._is_noting and os.getpid() == self._process:
                self._is_noting = True
                try:
                    note(*args, **kwargs)
                finally:
                    self._is_noting = False
            return function(*args, **kwargs)

        return noting

    def _on_open(self, file: Any = None, mode: str = "r", *_: Any, **__: Any) -> None:
        if (path := self._watched(file)) is None:
            return
        if "w" in mode or "x" in mode or _EVENT_FILE in path:
            self._on_write(path, is_binary="b" in mode)
        elif "r" in mode and _changed_ns(path) >= self._run_start_ns:
            self._read_back.add(path)

    def _on_move(self, src: Any, dst: Any, **_: Any) -> None:
        if (path := self._watched(dst)) is not None and os.path.isfile(src):
            source = self._written.pop(self._watched(src) or "", None)
            self._on_write(path, is_binary=True, is_model=bool(source and source.is_model))

    def _on_torch_save(self, file: Any, *_: Any) -> None:
        is_open = not isinstance(file, str | os.PathLike)
        if (path := self._watched(getattr(file, "name", None) if is_open else file)) is not None:
            self._on_write(path, is_binary=True, is_model=True)

    def _on_safetensors_save(self, tensors: Any, filename: Any, *_: Any, **__: Any) -> None:
        self._on_torch_save(filename)

    def _on_write(self, path: str, is_binary: bool, is_model: bool = False) -> None:
        is_model |= path.endswith(_MODEL_SUFFIXES)
        is_in_loop = rehearsal.sees_cut_data()
        self._written[path] = Written(user_line(), is_model, is_in_loop)
        if path in self._created or not os.path.lexists(path):
            # A download is written before the loop, and only once.
            is_output = is_in_loop or (is_model and path in self._earlier_runs)
            is_output = (is_output and is_binary) or _EVENT_FILE in path
            self._created[path] = self._created.get(path) or is_output
        elif path not in self._copies and self._is_untouched(path):
            os.makedirs(self._scratch, exist_ok=True)
            copy = shutil.copy2(path, tempfile.mkdtemp(dir=self._scratch))
            if self._is_untouched(path):  # Or else another rank has written it, and has a copy.
                self._copies[path] = copy

    def _is_untouched(self, path: str) -> bool:
        return os.path.isfile(path) and _changed_ns(path) < self._start_ns

    def _watched(self, file: Any) -> str | None:
        if not isinstance(file, str | bytes | os.PathLike):
            return None
        path = os.path.realpath(os.fsdecode(file))
        return None if path.startswith(self._exempt) or "__pycache__" in path else path


def _changed_ns(path: str) -> int:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return 0


def _checksum(path: str) -> int | None:
    try:
        with open(path, "rb") as file:
            return zlib.crc32(file.read(_CHECKSUM_BYTES))
    except OSError:
        return None

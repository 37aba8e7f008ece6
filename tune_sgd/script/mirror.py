"""`Mirror`: a trial's own view of the working folder, in which the script reads and writes.

It has links to the user's files, and copies of the small ones. The folders above it are mirrored
too, so that `../data` works. A link becomes a copy just before Python would write through it.
"""

import contextlib
import functools
import importlib
import itertools
import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

_FOLDER = ".mirror"
_LEVELS_ABOVE = 3
#: What is small enough to copy for each trial. That protects it from writers in C too.
_SMALL_FILE_BYTES = 1 << 18
_SMALL_FOLDER_ENTRIES = 200
_WRITING = os.O_WRONLY | os.O_RDWR
#: For an audit event, the places among its arguments of the paths whose entries it changes.
_ENTRIES = {
    "os.mkdir": [0],
    "os.remove": [0],
    "os.rename": [0, 1],
    "os.link": [1],
    "os.symlink": [1],
}
_CONTENTS = ("os.truncate", "os.chmod", "os.utime", "os.rmdir", "shutil.rmtree", "sqlite3.connect")
_WALKS = ("os.walk", "pathlib.Path.rglob")


@dataclass(frozen=True)
class Mirror:
    """`shared` are folders, relative to `working`, whose writes are not redirected."""

    working: Path
    trial_folder: Path
    shared: tuple[str, ...] = ()

    @functools.cached_property
    def inside(self) -> Path:
        """Stands for the working folder."""
        return self._root / self.working.relative_to(self._top)

    @property
    def _root(self) -> Path:
        return self.trial_folder / _FOLDER / "top"

    @property
    def _top(self) -> Path:
        return [self.working, *self.working.parents][: 1 + _LEVELS_ABOVE][-1]

    def create(self) -> None:
        shutil.rmtree(self._root.parent, ignore_errors=True)
        for name in self.shared:
            (self.working / name).mkdir(parents=True, exist_ok=True)
        self.inside.mkdir(parents=True)
        for folder in self._above():
            # A folder on the way, such as /home, may let us through without showing its entries.
            with contextlib.suppress(PermissionError):
                for original in self._original(folder).iterdir():
                    if not (folder / original.name).exists():
                        (folder / original.name).symlink_to(original)
        for original in self.working.iterdir():
            is_small = _is_small(original) and not self._stays_linked(original)
            self._add(original, self.inside / original.name, is_small, copies=True)

    def collect(self) -> None:
        """Moves what the script has written to the trial's folder, and removes the mirror."""
        if not self.inside.is_dir():
            return
        self._collect(self.inside, self.trial_folder)
        for folder in self._above():
            for made in folder.iterdir():
                if made not in (self.inside, *self.inside.parents) and not self._is_link(made):
                    # Outside the working folder, a file goes where the script has asked for it.
                    wanted = self._original(made)
                    spare = self.trial_folder / made.name
                    shutil.move(made, spare if os.path.lexists(wanted) else wanted)
        shutil.rmtree(self._root.parent)

    def redirect_writes(self) -> None:
        """For the rest of this process."""
        is_busy = threading.local()

        def guarded(action: Callable[[], None]) -> None:
            if not getattr(is_busy, "now", False):
                is_busy.now = True
                try:
                    action()
                finally:
                    is_busy.now = False

        def on_event(event: str, args: tuple[Any, ...]) -> None:
            if event == "open" and args[2] & _WRITING:
                guarded(lambda: self._own(args[0], keeps_content=not args[2] & os.O_TRUNC))
            elif event in _ENTRIES and args[-1] in (None, -1):  # Not relative to a descriptor.
                for place in _ENTRIES[event]:
                    guarded(lambda: self._own_entry(args[place], event))  # noqa: B023
            elif event in _CONTENTS and (event != "os.rmdir" or args[-1] in (None, -1)):
                guarded(lambda: self._own(args[0]))
            elif event in _WALKS:
                guarded(lambda: self._show_all(args[0]))

        def before(module: Any, name: str, place: int) -> None:
            save = getattr(module, name)

            def redirected(*args: Any, **kwargs: Any) -> Any:
                guarded(lambda: self._own(args[place], keeps_content=False))
                return save(*args, **kwargs)

            setattr(module, name, redirected)

        sys.addaudithook(on_event)
        # These two write without Python's `open`.
        before(sys.modules["torch.serialization"], "_open_zipfile_writer", 0)
        with contextlib.suppress(ImportError):
            before(importlib.import_module("safetensors.torch"), "serialize_file", 1)

    def _above(self) -> list[Path]:
        return [each for each in self.inside.parents if each.is_relative_to(self._root)]

    def _original(self, path: Path) -> Path:
        return self._top / path.relative_to(self._root)

    def _is_link(self, path: Path) -> bool:
        """Whether it is one of the mirror's links, and not one that the script has made."""
        return path.is_symlink() and path.readlink() == self._original(path)

    def _stays_linked(self, original: Path) -> bool:
        is_shared = any(original == self.working / name for name in self.shared)
        return is_shared or original == self.trial_folder.parent

    def _add(self, original: Path, place: Path, is_deep: bool, copies: bool) -> None:
        """A folder is mirrored in all its depth or is one link, since `os.walk` follows no link."""
        is_own_link = original.is_symlink() and original.parent != self.working
        if is_deep and original.is_dir() and not (is_own_link or self._stays_linked(original)):
            place.mkdir()
            for each in original.iterdir():
                self._add(each, place / each.name, is_deep, copies)
        elif copies and _is_small_file(original):
            shutil.copy2(original, place)
        else:
            place.symlink_to(original)

    def _links_to(self, file: Any) -> Iterator[Path]:
        """The mirror's links on the way to a file in the working folder, as each is reached."""
        if not isinstance(file, str | bytes | os.PathLike):
            return
        path = Path(os.path.abspath(os.fsdecode(file)))
        if path.is_relative_to(self.inside):
            for step in itertools.accumulate(path.relative_to(self.inside).parts, os.path.join):
                if self._stays_linked(self.working / step):
                    return
                if self._is_link(self.inside / step):
                    yield self.inside / step

    def _own(self, file: Any, keeps_content: bool = True) -> None:
        """Replaces each link on the way to `file`."""
        for link in self._links_to(file):
            # The trial's ranks share the mirror.
            with filelock.FileLock(self._root.parent / "lock"):
                if self._is_link(link):
                    self._replace(link, keeps_content)

    def _own_entry(self, file: Any, event: str) -> None:
        if not isinstance(file, str | bytes | os.PathLike):
            return
        # Making a folder that is there changes nothing, and scripts do it all the time.
        if event == "os.mkdir" and os.path.lexists(file):
            return
        is_moved = event == "os.rename" and os.path.lexists(file)
        self._own(file if is_moved else os.path.dirname(os.path.abspath(file)))

    def _replace(self, link: Path, keeps_content: bool) -> None:
        original = self._original(link)
        made = self._root.parent / "partial"
        if original.is_dir():
            made.mkdir()
            for each in original.iterdir():
                self._add(each, made / each.name, is_deep=True, copies=False)
        elif keeps_content and original.is_file():
            shutil.copy2(original, made)
        elif original.exists() and not original.is_file():
            return  # A pipe or a device.
        link.unlink()
        if made.exists():
            made.rename(link)

    def _show_all(self, top: Any) -> None:
        """A walk from the working folder itself would pass over the linked folders."""
        if isinstance(top, str | os.PathLike) and os.path.abspath(top) == str(self.inside):
            for each in self.inside.iterdir():
                if each.is_dir() and not each.name.startswith("."):
                    self._own(each)

    def _collect(self, folder: Path, target: Path) -> None:
        for made in folder.iterdir():
            original = self._original(made)
            if made.is_dir() and not made.is_symlink():
                if not original.exists():
                    (target / made.name).mkdir(parents=True, exist_ok=True)
                self._collect(made, target / made.name)
            elif not self._is_link(made) and not _is_copy(made, original):
                target.mkdir(parents=True, exist_ok=True)
                made.replace(target / made.name)


def _is_small_file(path: Path) -> bool:
    return path.is_file() and path.stat().st_size <= _SMALL_FILE_BYTES and os.access(path, os.R_OK)


def _is_small(path: Path) -> bool:
    if path.name.startswith(".") or not os.access(path, os.R_OK):
        return False
    counts = itertools.accumulate(len(folders) + len(files) for _, folders, files in os.walk(path))
    return all(count <= _SMALL_FOLDER_ENTRIES for count in counts)


def _is_copy(made: Path, original: Path) -> bool:
    if made.is_symlink() or not original.is_file():
        return False
    own = made.stat()
    theirs = original.stat()
    # Some filesystems keep only whole seconds.
    is_as_old = own.st_mtime_ns in (theirs.st_mtime_ns, int(theirs.st_mtime) * 10**9)
    return own.st_size == theirs.st_size and is_as_old

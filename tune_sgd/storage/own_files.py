"""Which files in an experiment's folder are ours, since only those may be replaced or deleted.

The user writes there too, through `trial.folder` or by hand, and may well choose a name that Tune
uses, such as result.json. So a name is no proof, and what we write is listed in `LIST_FILE`.
"""

import contextlib
import json
import re
import zlib
from collections.abc import Collection, Iterable
from pathlib import Path

from tune_sgd.errors import warn
from tune_sgd.storage import history
from tune_sgd.utils.files import CHECKPOINT_FILE

#: In an experiment's folder, the checksums of Tune's files. In a checkpoint's, its further files.
LIST_FILE = ".tune_sgd_files"
CHECKPOINT_NAME = re.compile(r"checkpoint_\d{6,}")
_IN_EVERY_CHECKPOINT = {CHECKPOINT_FILE, history.ORIGIN_FILE}
#: Tune's state and its searcher's, which only another Tune run in the same second would so name.
_SNAPSHOT = re.compile(r"[\w-]+state-\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d\.(json|pkl)")
#: For the folders of releases that kept no list.
_TUNES_TOP_FILES = ("experiment_state-*.json", "pbt_global.txt", "pbt_policy_*.txt")
_TUNES_TRIAL_FILES = ("result.json", "progress.csv", "params.json", "params.pkl", "error.txt")


class TuneFiles:
    """The logs and snapshots that Tune writes elsewhere and copies into the experiment's folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        try:
            #: By relative path, the file's checksum. While it is written, the old one and the new.
            self._checksums: dict[str, list[int]] = json.loads((folder / LIST_FILE).read_bytes())
        except (FileNotFoundError, ValueError):
            self._checksums = self._found_by_name()

    def copy_from(self, staging: Path) -> None:
        """Copies what has changed, except over a file of the user's."""
        changed = {}
        for source in _files_in(staging):
            name = source.relative_to(staging).as_posix()
            new = _content(source)
            old = _content(self._folder / name)
            if new == old and (self._folder / name).exists():
                continue
            was_cut_short = len(self._checksums.get(name, ())) > 1 and new.startswith(old)
            if not old or was_cut_short or self._is_listed(name, old) or _SNAPSHOT.fullmatch(name):
                changed[name] = new
                self._checksums[name] = [zlib.crc32(old), zlib.crc32(new)]
            else:
                # Without the trial's folder, so that Python shows it once for all trials.
                warn(
                    f"A {source.name} under {self._folder} is your own file, so Tune's log of that "
                    "name is not stored there. load_experiment has all results without it."
                )
        # The list comes first, so that after a kill it covers both the old and the new content.
        self._write_list()
        for name, content in changed.items():
            self._write(name, content)
            del self._checksums[name][0]
        self._write_list()

    def remove(self, trial_folders: Collection[str]) -> None:
        """Removes Tune's files at the top and in these folders. Other folders may be copies."""
        for name in self._checksums:
            is_wanted = "/" not in name or name.partition("/")[0] in trial_folders
            if is_wanted and self._is_listed(name, _content(self._folder / name)):
                (self._folder / name).unlink(missing_ok=True)
        (self._folder / LIST_FILE).unlink(missing_ok=True)

    def _is_listed(self, name: str, content: bytes) -> bool:
        return zlib.crc32(content) in self._checksums.get(name, ())

    def _write_list(self) -> None:
        self._write(LIST_FILE, json.dumps(self._checksums).encode())

    def _write(self, name: str, content: bytes) -> None:
        # In place, as Tune does, since a mounted object store may not rename.
        (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self._folder / name).write_bytes(content)

    def _found_by_name(self) -> dict[str, list[int]]:
        trials = {file.parent for file in self._folder.glob(f"*/{history.PREFIX}*")}
        files = [trial / name for trial in trials for name in _TUNES_TRIAL_FILES]
        files += [file for pattern in _TUNES_TOP_FILES for file in self._folder.glob(pattern)]
        return {
            file.relative_to(self._folder).as_posix(): [zlib.crc32(file.read_bytes())]
            for file in files
            if file.is_file()
        }


def names_in(folder: Path) -> set[str]:
    """The relative paths of the folder's files, at any depth."""
    return {file.relative_to(folder).as_posix() for file in _files_in(folder)}


def list_checkpoint_files(checkpoint: Path, names: set[str]) -> None:
    """Notes what was saved beyond the usual files, such as a framework's own."""
    if further := names - _IN_EVERY_CHECKPOINT:
        (checkpoint / LIST_FILE).write_text(json.dumps(sorted(further)))


def has_users_files(checkpoint: Path) -> bool:
    return not names_in(checkpoint) <= _checkpoint_files(checkpoint)


def remove_checkpoint(checkpoint: Path) -> None:
    """Leaves what the user has added, and a folder that merely has a checkpoint's name."""
    if CHECKPOINT_NAME.fullmatch(checkpoint.name) and (checkpoint / history.ORIGIN_FILE).is_file():
        remove_files(checkpoint, _checkpoint_files(checkpoint))


def remove_files(folder: Path, names: Iterable[str]) -> None:
    """Removes these files, and the folders up to `folder` that this leaves empty."""
    for name in names:
        (folder / name).unlink(missing_ok=True)
        for parent in Path(name).parents:
            with contextlib.suppress(OSError):
                (folder / parent).rmdir()


def _checkpoint_files(checkpoint: Path) -> set[str]:
    try:
        further = json.loads((checkpoint / LIST_FILE).read_bytes())
    except (FileNotFoundError, ValueError):
        further = []
    return {*_IN_EVERY_CHECKPOINT, LIST_FILE, *further}


def _files_in(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if not path.is_dir()]


def _content(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except FileNotFoundError:
        return b""

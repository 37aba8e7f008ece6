"""`Store`: a sweep's folder, held by one process, which writes the ledger there."""

import contextlib
import errno
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from tune_sgd.errors import SettingsError, TuneSGDError, warn
from tune_sgd.storage import history, ledger, rewinding
from tune_sgd.storage.folder import SNAPSHOT_PREFIX
from tune_sgd.storage.ledger import Event, Ledger, TrialRecord
from tune_sgd.storage.own_files import TuneFiles
from tune_sgd.utils.files import replacing, retrying, sync

_LOCK = ".tune_sgd_lock"
#: How a filesystem says that it has no locks, as Lustre and NFS may.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP)


class Store:
    """Keeps `ledger` and its file in step. `opened` gives a store whose folder is locked."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = path / ledger.FILE
        snapshot = next(path.glob(f"{SNAPSHOT_PREFIX}*.json"), None)
        if snapshot is not None and not self._file.exists():
            raise SettingsError(
                f"{path} holds an experiment that sweep did not start ({snapshot.name}). Give "
                "another path. load_experiment reads that one, and Tune can resume it."
            )
        content = self._file.read_bytes() if self._file.exists() else b""
        self.ledger = Ledger(content)
        #: Whether the file ends with the last event's whole line, so that the next can follow.
        self._can_append = not content or content.endswith(b"\n")
        if self.ledger.damaged:
            raise TuneSGDError(
                f"Line {self.ledger.damaged[0]} of {self._file} is damaged, so the sweep cannot go "
                "on. Restore that file from a copy. load_experiment still reads the results."
            )

    def add(self, event: str, **fields: Any) -> None:
        record = {"event": event, **fields}
        retrying(lambda: self._write(record))
        self.ledger.apply(record)

    def clear(self) -> None:
        """Removes what we wrote in an earlier call that got no result. The user's files stay."""
        if self.ledger.trials:
            TuneFiles(self.path).remove(self.ledger.trials)
        for trial in self.ledger.trials.values():
            self.rewind(trial)
            with contextlib.suppress(OSError):
                (self.path / trial.id).rmdir()
        search = self.ledger.about.get("arguments", {}).get("search")
        if search not in ("random", "adaptive", "BasicVariantGenerator"):
            for count in range(1, self.ledger.drawn + 1)[-2:]:
                self.searcher_file(count).unlink(missing_ok=True)
        self._file.unlink(missing_ok=True)
        self.ledger = Ledger()

    def inherit(self, checkpoint: Path, trial_id: str) -> None:
        """Gives a new trial a copy of another's checkpoint, since that one may soon be pruned."""
        copy = self.path / trial_id / ledger.INHERITED
        shutil.copytree(checkpoint, copy, dirs_exist_ok=True)
        origin = json.loads((copy / history.ORIGIN_FILE).read_bytes())
        (copy / history.ORIGIN_FILE).write_text(json.dumps(origin and origin | {"inherited": True}))
        sync(*copy.rglob("*"), copy, copy.parent)

    def searcher_file(self, trials: int) -> Path:
        """The file with the searcher as it was after this many trials."""
        return self.path / f"searcher-{trials}.pkl"

    def rewind(self, trial: TrialRecord) -> None:
        """Drops a trial's rows after its last checkpoint, since it will report them again."""
        has_own_rows = not trial.inherited or trial.checkpoint != ledger.INHERITED
        rewinding.rewind(self.path / trial.id, trial.checkpoint, has_own_rows)

    def _write(self, record: Event) -> None:
        """Appends, or writes the file anew where that fails, as on a mounted object store."""
        if self._can_append:
            try:
                with self._file.open("ab") as file:
                    file.write(_lines([record]))
                # Or after a power cut it might name a checkpoint that has since been deleted.
                sync(self._file)
                return
            except OSError:
                self._can_append = False
        with replacing(self._file) as partial:
            partial.write_bytes(_lines([*self.ledger.events, record]))
        self._can_append = True


def _lines(events: list[Event]) -> bytes:
    return "".join(f"{json.dumps(event)}\n" for event in events).encode()


@contextlib.contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[Store]:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path).strip():
        raise SettingsError(f"path={path!r} cannot be used. Give the sweep's folder.")
    if "://" in str(path):
        raise SettingsError(
            f"path={path!r} is a URI, but sweep locks its folder and appends to files there. Give "
            "a folder that every machine has mounted, or use tune.run with storage_path."
        )
    folder = Path(path).expanduser().resolve()
    # The system frees this kind of lock if the process is killed. A soft one would stay.
    lock = filelock.FileLock(folder / _LOCK, fallback_to_soft=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise TuneSGDError(
            f"Another sweep is running in {folder}. Wait for it, or give another path. "
            "`tune-sgd status` shows how it stands."
        ) from None
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise SettingsError(f"path={path!r} cannot be used: {error.strerror}.") from error
        warn(f"{folder} cannot be locked ({error.strerror}). Run only one sweep there at a time.")
    try:
        yield Store(folder)
    finally:
        lock.release()

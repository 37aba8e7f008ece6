"""`Store`: a sweep's folder, held by one process, which writes the ledger there."""

import base64
import contextlib
import errno
import json
import os
import pickle
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from tune_sgd.analysis.folder import SNAPSHOT_PREFIX
from tune_sgd.errors import SettingsError, TuneSGDError, warn
from tune_sgd.pool.launchers.ray_objects import RaySerialized
from tune_sgd.storage import history, ledger
from tune_sgd.storage.ledger import Ledger, TrialRecord
from tune_sgd.storage.own_files import TuneFiles, remove_checkpoint
from tune_sgd.sweeps.rewinding import rewind_history
from tune_sgd.utils.files import replacing, retrying, sync

_LOCK = ".tune_sgd_lock"
#: How a filesystem says that it has no locks, as Lustre and NFS may.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP)


class Store:
    def __init__(self, path: Path) -> None:
        self.path, self._file = path, path / ledger.FILE
        snapshot = next(path.glob(f"{SNAPSHOT_PREFIX}*.json"), None)
        if snapshot is not None and not self._file.exists():
            raise SettingsError(
                f"{path} holds an experiment that sweep did not start ({snapshot.name}). Give "
                "another path. load_experiment reads that one, and Tune can resume it."
            )
        content = self._file.read_bytes() if self._file.exists() else b""
        self.ledger = Ledger(content)
        #: What the file should hold, and whether it is known to hold just that.
        self._content = bytearray(content[: self.ledger.length])
        if self._content and not self._content.endswith(b"\n"):
            self._content += b"\n"
        self._is_exact = self._content == content
        if self.ledger.damaged:
            raise TuneSGDError(
                f"Line {self.ledger.damaged[0]} of {self._file} is damaged, so the sweep cannot go "
                "on. Restore that file from a copy. load_experiment still reads the results."
            )

    def add(self, event: str, **fields: Any) -> None:
        record = {"event": event, **fields}
        line = f"{json.dumps(record)}\n".encode()
        retrying(lambda: self._write(line))
        self._content += line
        self.ledger.apply(record)

    def clear(self) -> None:
        """Removes what we wrote in an earlier call that got no result. The user's files stay."""
        if self.ledger.trials:
            TuneFiles(self.path).remove(self.ledger.trials)
        search = self.ledger.about.get("arguments", {}).get("search")
        had_searcher = search not in ("random", "BasicVariantGenerator")
        for count, trial in enumerate(self.ledger.trials.values(), 1):
            self.rewind(trial)
            with contextlib.suppress(OSError):
                (self.path / trial.id).rmdir()
            if had_searcher and count >= len(self.ledger.trials) - 1:
                self.searcher_file(count).unlink(missing_ok=True)
        self._file.unlink(missing_ok=True)
        self.ledger, self._content, self._is_exact = Ledger(), bytearray(), True

    def searcher_file(self, trials: int) -> Path:
        """Holds the searcher as it was after this many trials."""
        return self.path / f"searcher-{trials}.pkl"

    def rewind(self, trial: TrialRecord) -> None:
        """Drops a trial's rows after its last checkpoint, since it will report them again."""
        folder = self.path / trial.id
        for later in folder.glob("checkpoint_*"):
            if later.name > (trial.checkpoint or ""):
                remove_checkpoint(later)
        rewind_history(folder, trial.checkpoint)

    def _write(self, line: bytes) -> None:
        """Appends, or writes the file anew where that fails, as on a mounted object store."""
        can_append, self._is_exact = self._is_exact, False
        if can_append:
            with contextlib.suppress(OSError):
                with self._file.open("ab") as file:
                    file.write(line)
                # Or after a power cut it might name a checkpoint that has since been deleted.
                sync(self._file)
                self._is_exact = True
        if not self._is_exact:
            with replacing(self._file) as partial:
                partial.write_bytes(self._content + line)
            self._is_exact = True


@contextlib.contextmanager
def opened(path: Any) -> Iterator[Store]:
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
            "`tune-sgd report --watch` follows it."
        ) from None
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise SettingsError(f"path={path!r} cannot be used: {error.strerror}.") from error
        warn(f"{folder} cannot be locked ({error.strerror}). Run only one sweep there at a time.")
    try:
        yield Store(folder)
    finally:
        lock.release()


def config_fields(config: Mapping[str, Any]) -> dict[str, Any]:
    """A config as the ledger holds it."""
    pickled = base64.b64encode(RaySerialized.of(dict(config), "the space").payload).decode()
    return {"config": history.encode(config), "pickled": pickled}


def config_of(trial: TrialRecord) -> dict[str, Any]:
    return pickle.loads(base64.b64decode(trial.pickled))  # type: ignore[no-any-return]

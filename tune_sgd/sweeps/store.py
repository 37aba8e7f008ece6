"""`Store`: a sweep's folder, held by one process, which writes the ledger there."""

import base64
import contextlib
import fcntl
import json
import os
import pickle
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tune_sgd import history, ledger
from tune_sgd.analysis.folder import SNAPSHOT_PREFIX
from tune_sgd.errors import SettingsError, TuneSGDError
from tune_sgd.files import replacing, retrying, sync
from tune_sgd.ledger import Ledger, TrialRecord
from tune_sgd.pool.launchers.ray_objects import RaySerialized
from tune_sgd.sweeps.rewinding import rewind_history

_LOCK = ".tune_sgd_lock"


class Store:
    def __init__(self, path: Path) -> None:
        self.path, self._file = path, path / ledger.FILE
        if not self._file.exists() and any(n.startswith(SNAPSHOT_PREFIX) for n in os.listdir(path)):
            raise SettingsError(
                f"{path} holds an experiment that sweep did not start. Give another path. "
                "load_experiment reads that one, and Tune can resume it."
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
        """Removes what an earlier call left that got no result."""
        for trial_id in self.ledger.trials:
            shutil.rmtree(self.path / trial_id, ignore_errors=True)
        for name in os.listdir(self.path):
            if name.startswith((SNAPSHOT_PREFIX, "searcher-")):
                (self.path / name).unlink()
        self._file.unlink(missing_ok=True)
        self.ledger, self._content, self._is_exact = Ledger(), bytearray(), True

    def rewind(self, trial: TrialRecord) -> None:
        """Drops a trial's rows after its last checkpoint, since it will report them again."""
        folder = self.path / trial.id
        for later in folder.glob("checkpoint_*"):
            if later.name > (trial.checkpoint or ""):
                shutil.rmtree(later)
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
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / _LOCK).open("w")
    except OSError as error:
        raise SettingsError(f"path={path!r} cannot be used: {error.strerror}.") from error
    with lock:
        try:
            # The system frees it if this process is killed.
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise TuneSGDError(
                f"Another sweep is running in {folder}. Wait for it, or give another path. "
                "`tune-sgd report --watch` follows it."
            ) from None
        yield Store(folder)


def config_fields(config: Mapping[str, Any]) -> dict[str, Any]:
    """A config as the ledger holds it."""
    pickled = base64.b64encode(RaySerialized.of(dict(config), "the space").payload).decode()
    return {"config": history.encode(config), "pickled": pickled}


def config_of(trial: TrialRecord) -> dict[str, Any]:
    return pickle.loads(base64.b64decode(trial.pickled))  # type: ignore[no-any-return]

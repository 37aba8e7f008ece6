"""Writes a trial's history straight to its storage, so that a killed driver loses no row."""

import contextlib
import json
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tune_sgd.errors import warn
from tune_sgd.storage import history
from tune_sgd.utils.files import retrying

if TYPE_CHECKING:
    from pyarrow.fs import FileSystem

#: Object stores cannot append, so there a file is written anew for each line, up to this many.
_LINES_A_FILE = 50


class HistoryWriter:
    """Writes one attempt: from a trial's start, or restart, to its next pause, error or end."""

    def __init__(
        self, filesystem: "FileSystem", folder: str, trial_id: str, config: Mapping[str, Any]
    ) -> None:
        self._filesystem = filesystem
        self._folder = folder
        self._attempt = uuid.uuid4().hex[:12]
        self._start = {
            history.EVENT: "start",
            "format": history.FORMAT_VERSION,
            "stint": self._attempt,
            "trial_id": trial_id,
            # Its last lines may be stored after the next attempt's first, so readers sort by this.
            "timestamp": time.time(),
            "config": history.encode(config),
        }
        #: The start line, which begins this attempt's part of each file. Made with the first line.
        self._header = ""
        #: The row whose weights the replicas hold now.
        self._origin: dict[str, Any] | None = None
        #: The lines that are not known to be stored.
        self._unwritten: list[str] = []
        self._has_stored = False
        #: Whether it appends to one file. Never after a failure: the next attempt may have begun.
        self._appends: bool = filesystem.type_name == "local"
        #: Otherwise: the numbered file that it writes, the lines there, and the most that fit.
        self._name = ""
        self._lines: list[str] = []
        self._most_lines = _LINES_A_FILE

    def restored_from(self, checkpoint_dir: str) -> None:
        try:
            self._origin = json.loads(Path(checkpoint_dir, history.ORIGIN_FILE).read_text())
        except (OSError, ValueError):
            self._origin = None

    @property
    def has_inherited(self) -> bool:
        """Whether it was restored from another trial, by `tune-sgd add --from`."""
        return "inherited" in (self._origin or {})

    def mark(self, checkpoint_dir: str) -> None:
        """Notes in a checkpoint's folder which result its weights gave."""
        Path(checkpoint_dir, history.ORIGIN_FILE).write_text(json.dumps(self._origin))

    def add_result(self, result: Mapping[str, Any]) -> None:
        self._write({key: value for key, value in result.items() if key != "config"})
        self._origin = {"stint": self._attempt, "iteration": result["training_iteration"]}

    def add_checkpoint(self, name: str, elapsed_s: float) -> None:
        event = {"name": name, "of": self._origin, "time_s": elapsed_s}
        self._write({history.EVENT: "checkpoint", **event})

    def flush(self) -> None:
        """Storage that fails does not fail the trial. The lines wait for the next call."""
        try:
            if self._unwritten:
                retrying(self._store)
        except OSError as error:
            warn(
                f"Cannot write the history in {self._folder}: {error}. Its last "
                f"{len(self._unwritten)} lines are tried again for as long as the trial runs."
            )

    def _write(self, record: Mapping[str, Any]) -> None:
        if not self._header:
            # The blank line ends a line that a kill left half written.
            self._header = "\n" + json.dumps({**self._start, "parent": self._origin}) + "\n"
        self._unwritten.append(json.dumps(record, default=repr) + "\n")
        self.flush()

    def _store(self) -> None:
        may_append = self._appends
        self._appends = False
        if not self._has_stored:
            self._filesystem.create_dir(self._folder)
            # Numbered files are read last, so once there is one, later lines must follow it.
            may_append = may_append and not any(Path(self._folder).glob(f"{history.PREFIX}_*"))
        if may_append:
            # A mounted object store passes for a local folder, and only a failed append tells.
            with contextlib.suppress(OSError):
                self._append()
                self._appends = True
        if not self._appends:
            self._write_numbered_file()
        self._unwritten = []
        self._has_stored = True

    def _append(self) -> None:
        path = Path(self._folder, history.PREFIX + history.SUFFIX)
        with path.open("a", encoding="utf-8") as file:
            file.write(("" if self._has_stored else self._header) + "".join(self._unwritten))

    def _write_numbered_file(self) -> None:
        if not 0 < len(self._lines) < self._most_lines:
            self._lines = []
            self._name = f"{history.PREFIX}_{time.time_ns()}{history.SUFFIX}"
        lines = self._lines + self._unwritten
        try:
            with self._filesystem.open_output_stream(f"{self._folder}/{self._name}") as stream:
                stream.write("".join([self._header, *lines]).encode())
        except OSError:
            # That may have emptied the file, and some stores never overwrite. So all its lines
            # go to a new file, and none is written twice from now on.
            self._unwritten = lines
            self._most_lines = 1
            raise
        self._lines = lines

"""Writes a trial's history straight to its storage, so that a killed driver loses no row."""

import json
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tune_sgd import history

#: Object stores cannot append, so there a file is written anew for each line, up to this many.
_LINES_A_FILE = 50


class HistoryWriter:
    """For one attempt: from a trial's start, or restart, to its next pause, error or end."""

    def __init__(
        self, filesystem: Any, folder: str, trial_id: str, config: Mapping[str, Any]
    ) -> None:
        self._filesystem = filesystem
        self._folder = folder
        self._attempt = uuid.uuid4().hex[:12]
        encoded = history.encode(config)
        self._start: dict[str, Any] | None = {
            history.EVENT: "start",
            "format": history.format_of(encoded),
            "stint": self._attempt,
            "trial_id": trial_id,
            "config": encoded,
        }
        #: The row whose weights the replicas hold now.
        self._origin: dict[str, Any] | None = None
        self._lines: list[str] = []
        self._name = ""

    def restored_from(self, checkpoint_dir: str) -> None:
        try:
            self._origin = json.loads(Path(checkpoint_dir, history.ORIGIN_FILE).read_text())
        except (OSError, ValueError):
            self._origin = None

    def mark(self, checkpoint_dir: str) -> None:
        Path(checkpoint_dir, history.ORIGIN_FILE).write_text(json.dumps(self._origin))

    def add_result(self, result: Mapping[str, Any]) -> None:
        self._write({key: value for key, value in result.items() if key != "config"})
        self._origin = {"stint": self._attempt, "iteration": result["training_iteration"]}

    def add_checkpoint(self, name: str, elapsed_s: float) -> None:
        event = {"name": name, "of": self._origin, "time_s": elapsed_s}
        self._write({history.EVENT: "checkpoint", **event})

    def _write(self, record: Mapping[str, Any]) -> None:
        text = json.dumps(record, default=repr) + "\n"
        if self._start is not None:
            # The blank line ends a line that a kill left half written.
            text = "\n" + json.dumps({**self._start, "parent": self._origin}) + "\n" + text
            self._filesystem.create_dir(self._folder)
            self._start = None
        if self._filesystem.type_name == "local":
            path = Path(self._folder, history.PREFIX + history.SUFFIX)
            with path.open("a", encoding="utf-8") as file:
                file.write(text)
            return
        if len(self._lines) in (0, _LINES_A_FILE):
            self._lines, self._name = [], f"{history.PREFIX}_{time.time_ns()}{history.SUFFIX}"
        self._lines.append(text)
        with self._filesystem.open_output_stream(f"{self._folder}/{self._name}") as stream:
            stream.write("".join(self._lines).encode())

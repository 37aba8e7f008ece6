"""Cutting a trial's folder back to the checkpoint that it will go on from."""

import contextlib
import json
from pathlib import Path
from typing import Any, NamedTuple

from tune_sgd.storage import history
from tune_sgd.storage.own_files import remove_checkpoint
from tune_sgd.utils.files import replacing


class _Place(NamedTuple):
    """A line's place. Sorts as the reader does: by the attempt's start, then file and line."""

    began: float
    path: Path
    number: int


def rewind(folder: Path, checkpoint: str | None, has_own_rows: bool = True) -> None:
    """Drops the later checkpoints and rows. A history that never names `checkpoint` stays whole."""
    for later in folder.glob("checkpoint_*"):
        if later.name > (checkpoint or ""):
            remove_checkpoint(later)
    paths = [path for path in folder.glob("*") if history.FILE_NAME.fullmatch(path.name)]
    if checkpoint is None or not has_own_rows:
        for path in paths:
            path.unlink()
        return
    files: dict[Path, dict[_Place, bytes]] = {path: {} for path in paths}
    ends = []
    for path, lines in files.items():
        began = 0.0
        for number, line in enumerate(path.read_bytes().splitlines(keepends=True)):
            event = _parsed(line)
            if event.get(history.EVENT) == "start":
                began = history.start_time(event)
            place = _Place(began, path, number)
            lines[place] = line
            if event.get(history.EVENT) == "checkpoint" and event.get("name") == checkpoint:
                ends.append(place)
    if not ends:
        return
    for path, lines in files.items():
        # Inside one file the order is known, whatever the clocks said.
        own = [end.number for end in ends if end.path == path]
        kept = [
            line
            for place, line in lines.items()
            if (place.number <= max(own) if own else place <= max(ends))
        ]
        if not any(map(bytes.strip, kept)):
            path.unlink()
        elif len(kept) < len(lines):
            with replacing(path) as partial:
                partial.write_bytes(b"".join(kept))


def _parsed(line: bytes) -> dict[str, Any]:
    with contextlib.suppress(ValueError):
        if isinstance(parsed := json.loads(line), dict):
            return parsed
    return {}

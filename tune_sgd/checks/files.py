"""The files written: no two trials may keep their models at one path."""

from collections.abc import Mapping
from typing import Any

from tune_sgd.checks.findings import Finding
from tune_sgd.checks.rehearser import Rehearser, Run
from tune_sgd.runners.rehearsal.notes import Written


def compare(rehearser: Rehearser, other_config: Mapping[str, Any], names: list[str]) -> Finding:
    """`other_config` has other values for searched keys. `names` are of those that have none."""
    first = _hazards(rehearser.plain())
    # A path may hold the name of a class that is searched.
    first = {path: each for path, each in first.items() if not any(n in path for n in names)}
    second = _hazards(rehearser.another_trial(other_config)) if first else {}
    for path, written in first.items():
        again = second.get(path)
        is_output = written.is_model and written.is_in_loop
        if again is not None and (is_output or again.checksum != written.checksum):
            return Finding(
                "files",
                "differs",
                f"At {written.line}: every trial writes {path}, so trials would overwrite and read "
                f"each other's. {rehearser.spec.settings.advice.shared_file} Or leave it out: "
                "the sweep keeps the best checkpoints by itself.",
            )
    return Finding("files", "same", "No model is saved to a path that trials share.")


def _hazards(run: Run) -> dict[str, Written]:
    read_back = {path for notes in run.ranks for path in notes.read_back}
    written = {path: each for notes in reversed(run.ranks) for path, each in notes.written.items()}
    return {path: each for path, each in written.items() if each.is_model or path in read_back}

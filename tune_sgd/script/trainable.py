"""`as_trainable`: a script as a Tune trainable."""

import dataclasses
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tune_sgd.checks.findings import Finding, refuse
from tune_sgd.checks.running import ALL
from tune_sgd.checks.search import Search
from tune_sgd.errors import OUT_OF_MEMORY, ReplicaError, ReplicaMemoryError, SettingsError
from tune_sgd.patches.tune.searches import Searched
from tune_sgd.pool.session import Session
from tune_sgd.script import command, sources
from tune_sgd.script.settings import FAILURE, ScriptSettings
from tune_sgd.settings.declaration import function_taking
from tune_sgd.settings.sources import SettingsSource, resolve
from tune_sgd.trial.function import FunctionTrainable
from tune_sgd.utils.files import COMMAND_FILE
from tune_sgd.utils.metrics import CANNOT_PAUSE


class ScriptTrainable(FunctionTrainable):
    """A Tune trainable in which each trial runs a script on a pool of replicas."""

    _settings_class = ScriptSettings
    _stored_name = None

    @classmethod
    def _search(cls, searched: Searched) -> Search:
        search = super()._search(searched)
        if search.pauses:
            raise SettingsError(
                "A script can be stopped, but not paused or restored, as this sweep would need. "
                "Use a scheduler such as 'asha', or make it a function: see docs/loop.rst."
            )
        return search

    @classmethod
    def _announce(cls, searched: Searched) -> str:
        if cls._bound.values.get("check") is not False and not searched.is_resumed:
            refuse([cls._keys(cls._search(searched))])
        return super()._announce(searched)

    @classmethod
    def _check_alone(
        cls, session: Session[Any], search: Search, config: Mapping[str, Any]
    ) -> list[Finding]:
        """Runs the script up to its first result, which raises if it fails."""
        with tempfile.TemporaryDirectory() as folder:
            trial = dataclasses.replace(session.spec.trial, folder=folder)
            session.begin(dataclasses.replace(session.spec, trial=trial))
            try:
                result = _unless_failed(session.change(lambda runner: runner.iterate())[0])
                line = Path(folder, COMMAND_FILE).read_text(encoding="utf-8")
            finally:
                session.close()
        scores = ", ".join(f"{key}={result.get(key)}" for key in trial.metrics) or "a result"
        own = {
            "workers": Finding("workers", "skipped", "A script splits its own batches."),
            "pause": Finding("pause", "skipped", "A script is never paused."),
            "keys": cls._keys(search),
            "files": Finding(
                "files", "same", f"In a folder of its own, it gave {scores} by: {line}"
            ),
        }
        return [own[name] for name in ALL]

    @classmethod
    def _keys(cls, search: Search) -> Finding:
        values = cls._bound.values
        program = Path(values["working_folder"], values["program"])
        paths = sources.unread(program, search.keys_to_read(ScriptSettings))
        if names := [".".join(map(str, path)) for path in paths if path[-1] not in search.mentions]:
            return Finding(
                "keys",
                "differs",
                f"Nothing in {program.name} reads the searched {', '.join(map(repr, names))}, so "
                "the trials would not differ by it. Correct the name, or take it out of the space.",
            )
        return Finding("keys", "same", "The script may read each searched key.")

    def _iterate(self) -> dict[str, Any]:
        return _unless_failed(super()._iterate()) | {CANNOT_PAUSE: True}


@function_taking(ScriptSettings)
def as_trainable(
    program: str | os.PathLike[str] | None = None, **settings: Any
) -> type[ScriptTrainable]:
    """A trainable for `sweep`, `tune.run` or `Tuner` that runs a script as it is.

    The trial's hyperparameters become its arguments, and what it logs becomes the results.
    docs/scripts.rst describes that, and the settings.
    """
    if not hasattr(os, "fork"):
        raise SettingsError("Scripts need Linux or macOS. Make it a function: see docs/loop.rst.")
    source = SettingsSource.from_keywords(ScriptSettings, {"program": program, **settings})
    if program is None:
        resolve(ScriptSettings, source, default_seed=0)  # Raises that it is missing.
    values = dict(source.values)
    working = Path(values.get("working_folder") or ".").resolve()
    file = working / values["program"]
    if not file.is_file():
        raise SettingsError(f"program={program!r} cannot be used: there is no file {file}.")
    words, workers = command.without_torchrun(values.get("command") or command.DEFAULT)
    values |= {"command": command.with_variables(words), "working_folder": str(working)}
    if values.get("num_workers") is None:
        values["num_workers"] = workers
    trainable = ScriptTrainable._bind(SettingsSource(ScriptSettings, values))
    # A project that has moved is the same sweep, and one whose code has changed is not.
    del trainable._checksums["working_folder"]
    trainable._checksums |= sources.checksums_of(file)
    return trainable


def _unless_failed(result: dict[str, Any]) -> dict[str, Any]:
    """The runner returns a script's failure, so that the error has none of our own frames."""
    if FAILURE in result:
        is_full = result[FAILURE].startswith(OUT_OF_MEMORY)
        raise (ReplicaMemoryError if is_full else ReplicaError)(result[FAILURE])
    return result

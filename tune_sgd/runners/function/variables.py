"""`Variables`: the plain values that the loop has changed in the functions that hold it."""

from collections.abc import Mapping
from numbers import Number
from types import FrameType
from typing import Any

import torch

from tune_sgd.checkpoint.attributes import checksum
from tune_sgd.checkpoint.plain_values import Changes, Marks, PlainValues, Scene
from tune_sgd.runners.function.prepared import Prepared
from tune_sgd.training import frames
from tune_sgd.training.rank_values import join_ranks, own_changes, scene_of, warn_of_gaps
from tune_sgd.utils.configs import Path


class Variables:
    """Make it as the loop begins. All but `state_dict` is called in the loop's thread.

    After a checkpoint inside an epoch, the lines at the epoch's top run again. They get the values
    that they had the first time, and the checkpoint's own follow at the first batch.
    """

    def __init__(self, prepared: Prepared, config: Any) -> None:
        self._prepared = prepared
        self._comm = prepared.comm
        self._config = checksum(config)
        running = frames.running_frames()
        modules = (frame.f_globals.get("__name__", "") for frame in running.values())
        packages = {name.partition(".")[0] for name in modules}
        self._values = PlainValues(self._scene(running), packages)
        #: The frames of a paused loop. Held for longer, they would outlive their functions.
        self.paused: dict[str, FrameType] = {}
        #: The changes as the epoch began, and as the loop ended.
        self._at_top: Changes = {}
        self._at_end: Changes = {}
        #: The marks as the epoch began and at its first batch. What differs, its top has set up.
        self._top_marks: Marks = {}
        self._batch_marks: Marks | None = None
        #: A checkpoint's values, for as long as they have yet to be loaded at the first batch.
        self._waiting: Mapping[str, Any] | None = None

    def state_dict(self, in_epoch: bool) -> Mapping[str, Any]:
        """Collective."""
        if self._waiting is not None:
            return self._waiting
        now = self._at_end
        if self.paused:
            since = self._batch_marks if in_epoch else None
            now = self._values.changes(self._scene(self.paused), since, self._set_up_at_top(since))
        return {
            "config": self._config,
            "now": join_ranks(now, self._comm),
            "at_top": join_ranks(self._at_top, self._comm) if in_epoch else None,
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._waiting = saved if saved["at_top"] else None
        undone = self._load(saved, saved["at_top"] or saved["now"], self._values.start)
        warn_of_gaps(saved["now"], self._values.start, undone, self._comm, "keep it in trial.state")

    def begin_epoch(self) -> None:
        scene = self._scene(frames.running_frames())
        self._at_top = self._values.changes(scene)
        self._top_marks = self._values.marks(scene)
        self._batch_marks = None

    def begin_batches(self) -> None:
        self._batch_marks = self._values.marks(self._scene(frames.running_frames()))
        if self._waiting is not None:
            self._load(self._waiting, self._waiting["now"], self._batch_marks)
            self._waiting = None

    def end_loop(self) -> None:
        """The lines after the loop run again after a restore, so what they change is not saved."""
        self._at_end = self._values.changes(self._scene(frames.running_frames()))
        self._waiting = None

    def _set_up_at_top(self, marks: Marks | None) -> set[Path]:
        return {path for path, mark in (marks or {}).items() if mark != self._top_marks.get(path)}

    def _load(self, saved: Mapping[str, Any], joined: list[Changes], built: Marks) -> list[Path]:
        running = frames.running_frames()
        scene = self._scene(running)
        before = {name: dict(values) for name, values in scene.roots.items()}
        is_mutated = saved["config"] != self._config
        changes = own_changes(joined, self._comm)
        undone = self._values.load(scene, changes, built if is_mutated else None)
        modules = _globals_of(running)
        for name, old in before.items():
            values = scene.roots[name].items()
            new = {k: v for k, v in values if k not in old or v is not old[k]}
            if name in running:
                frames.write(running[name], new)
            else:
                modules[name].update(new)
        return undone

    def _scene(self, running: Mapping[str, FrameType]) -> Scene:
        prepared = self._prepared
        roots = {name: frames.read(frame) for name, frame in running.items()}
        for name, variables in _globals_of(running).items():
            roots[name] = {key: value for key, value in variables.items() if _is_number(value)}
        return scene_of(roots, prepared.strategy, [prepared.values, *prepared.stateful])


def _globals_of(running: Mapping[str, FrameType]) -> dict[str, dict[str, Any]]:
    return {f"module {each.f_globals.get('__name__')}": each.f_globals for each in running.values()}


def _is_number(value: Any) -> bool:
    """Of a module's variables only these count, as after `global best`. Others may be caches."""
    return isinstance(value, Number) or (isinstance(value, torch.Tensor) and not value.ndim)

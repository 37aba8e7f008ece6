"""Stepping the schedulers, and the log that lets a restore rebuild them under another config.

The log holds two kinds of entries, in order:

- `["step", scheduler indexes, args, kwargs, times]`
- `["set", {(optimizer, group, option): value}]`, for options that something else changed: the
  user's code, the optimizer itself, or a plateau scheduler, whose cuts depend on past losses.
"""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from tune_sgd.checkpoint.encoding import decode, encode
from tune_sgd.errors import CheckpointError, SettingsError
from tune_sgd.metrics import is_number, plain
from tune_sgd.settings.checks import accepts

#: The options of each parameter group, by the index of its optimizer and its own.
Options = dict[tuple[int, int], dict[str, Any]]
#: For each group, the saved group that held its parameters.
Ancestors = Mapping[tuple[int, int], tuple[int, int]]

_REPORTED = ("lr", "momentum", "weight_decay")
_PLATEAU_PROGRESS = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")


class Schedule:
    def __init__(
        self, optimizers: Sequence[Optimizer], schedulers: Sequence[Any], frequency: str | None
    ) -> None:
        self.optimizers = optimizers
        self.schedulers = schedulers
        self.frequency = frequency
        self._due = _sort_by_moment(schedulers, frequency)
        self._takes_metric = [not accepts(scheduler.step, 0) for scheduler in schedulers]
        self._built = self._options()
        self._built_schedulers = copy.deepcopy([s.state_dict() for s in schedulers])
        self._known = self._options()
        self._used: Options = {}
        self._log: list[list[Any]] = []
        self._stepping = False
        for index, scheduler in enumerate(schedulers):
            self._intercept(index, scheduler)
        for index, optimizer in enumerate(optimizers):
            # Quiets torch's warning of a scheduler that steps first, which a replay does on
            # purpose, as does fp16 when it skips a first update.
            optimizer._opt_called = True  # type: ignore[attr-defined]
            optimizer.register_step_pre_hook(lambda *_, index=index: self._note_use(index))

    @property
    def needs_validation(self) -> bool:
        return bool(self._due.get("validation"))

    def tick(self, moment: str, metric: float | None = None) -> None:
        """Steps the schedulers that are due at this moment."""
        due = self._due.get(moment)
        if not due:
            return
        fed = [index for index in due if self._takes_metric[index]]
        if fed and metric is None:
            source = "update_scheduler(metric)" if moment == "manual" else "a loss from validation"
            raise SettingsError(
                f"{type(self.schedulers[fed[0]]).__name__} needs a metric, but got none. "
                f"Expected {source}."
            )
        self._step([index for index in due if index not in fed], (), {})
        for index in fed:
            self._step([index], (metric,), {})

    def values_in_use(self) -> dict[str, float]:
        """The rates of the last step."""
        return reported_options((self._options() | self._used).values())

    def state_dict(self) -> dict[str, Any]:
        self._note_changes()
        return {
            "frequency": self.frequency,
            "built": encode(self._built, "An optimizer's options"),
            "built_schedulers": _scheduler_states(self._built_schedulers),
            "log": encode(self._log, "The arguments of scheduler.step()"),
        }

    def scheduler_states(self) -> list[Any]:
        return _scheduler_states([scheduler.state_dict() for scheduler in self.schedulers])

    def was_built_like(self, saved: Mapping[str, Any]) -> bool:
        own = self.state_dict()
        return None not in own["built_schedulers"] and all(
            plain(own[key]) == plain(saved[key])
            for key in ("frequency", "built", "built_schedulers")
        )

    def resume(self, saved: Mapping[str, Any], groups: Options, states: Sequence[Any]) -> None:
        """Takes over a saved schedule as it is."""
        self._install(decode(groups), decode(states), decode(saved["log"]))

    @contextmanager
    def undone_on_error(self) -> Iterator[None]:
        self._note_changes()
        options, log, used = self._options(), self._log, self._used
        states = copy.deepcopy([scheduler.state_dict() for scheduler in self.schedulers])
        try:
            yield
        except Exception:
            self._install(options, states, log)
            self._used = used
            raise

    def replay(
        self, saved: Any, states: Sequence[Any], ancestors: Ancestors, position: Mapping[str, int]
    ) -> None:
        """Goes from the options that the creators built to the saved position.

        Of the schedulers' saved `states`, only a plateau's patience is taken. `position` has the
        steps that a scheduler of each frequency has taken.
        """
        self._note_changes()
        self._install(copy.deepcopy(self._built), copy.deepcopy(self._built_schedulers), [])
        log = saved["log"]
        if (saved["frequency"], len(states)) != (self.frequency, len(self.schedulers)):
            due = [i for i in self._due.get(self.frequency or "", []) if not self._takes_metric[i]]
            steps = ["step", due, (), {}, position.get(self.frequency or "", 0)]
            log = [steps] if due else [entry for entry in log if entry[0] == "set"]
        for kind, *entry in log:
            if kind == "step":
                self._replay_steps(*entry)
            else:
                self._replay_changes(entry[0], saved["built"], ancestors)
        for scheduler, state in zip(self.schedulers, states, strict=False):
            if isinstance(scheduler, ReduceLROnPlateau) and state and "best" in state:
                vars(scheduler).update({name: state[name] for name in _PLATEAU_PROGRESS})
        self._note_changes()

    def _replay_steps(self, indexes: list[int], args: Any, kwargs: Any, times: int) -> None:
        for _ in range(times):
            try:
                self._step(indexes, tuple(args), kwargs)
            except Exception as error:
                raise CheckpointError(
                    f"the scheduler of the current config cannot take the {times} steps that were "
                    f"saved ({error}). Make its schedule at least that long"
                ) from error

    def _replay_changes(self, changes: Any, was_built: Options, ancestors: Ancestors) -> None:
        for place, ancestor in ancestors.items():
            old, new = was_built[ancestor], self._built[place]
            for (*where, name), value in changes.items():
                if tuple(where) != ancestor:
                    continue
                if name == "lr" and _base_rate(old) not in (0, _base_rate(new)):
                    self._assign(place, {name: value / _base_rate(old) * _base_rate(new)})
                elif name == "lr" or plain(old.get(name)) == plain(new.get(name)):
                    self._assign(place, {name: decode(value)})

    def _step(self, indexes: list[int], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not indexes:
            return
        self._note_changes()
        self._stepping = True
        try:
            for index in indexes:
                self.schedulers[index].step(*args, **kwargs)
        finally:
            self._stepping = False
        if isinstance(self.schedulers[indexes[0]], ReduceLROnPlateau):
            return
        entry = ["step", indexes, plain(args), plain(kwargs)]
        if self._log and self._log[-1][:-1] == entry:
            self._log[-1][-1] += 1
        else:
            self._log.append([*entry, 1])
        self._known = self._options()

    def _intercept(self, index: int, scheduler: Any) -> None:
        """Routes the user's own calls of `scheduler.step` through the log."""
        original = type(scheduler)

        def step(scheduler_self: Any, *args: Any, **kwargs: Any) -> None:
            if self._stepping or scheduler_self is not scheduler:
                original.step(scheduler_self, *args, **kwargs)
            elif self.frequency == "manual":
                self._step([index], args, kwargs)
            else:
                raise SettingsError(
                    f"The operator called scheduler.step(), but with scheduler_step_freq="
                    f"{self.frequency!r} it is stepped for you, also in your own loop. Remove the "
                    "call, or set scheduler_step_freq='manual'."
                )

        # A subclass, because an attribute would become part of the scheduler's state_dict().
        scheduler.__class__ = type(original.__name__, (original,), {"step": step})

    def _options(self) -> Options:
        groups = by_place(optimizer.param_groups for optimizer in self.optimizers)
        return {place: _options_of(group) for place, group in groups.items()}

    def _note_use(self, index: int) -> None:
        for number, group in enumerate(self.optimizers[index].param_groups):
            self._used[index, number] = {name: plain(group.get(name)) for name in _REPORTED}

    def _note_changes(self) -> None:
        now, changes = self._options(), {}
        for place, options in now.items():
            # All of a new group counts as set, so that a replay undoes the steps before it came.
            self._built.setdefault(place, options)
            known = self._known.get(place, {})
            for name, value in options.items():
                if name not in known or _differs(value, known[name]):
                    changes[(*place, name)] = value
        self._known = now
        if changes and self._log and self._log[-1][0] == "set":
            self._log[-1][1].update(changes)
        elif changes:
            self._log.append(["set", changes])

    def _assign(self, place: tuple[int, int], options: Mapping[str, Any]) -> None:
        group = self.optimizers[place[0]].param_groups[place[1]]
        for name, value in options.items():
            if isinstance(group.get(name), torch.Tensor) and not group[name].ndim:
                group[name].fill_(value)
            elif name not in ("params", "param_names"):
                group[name] = value

    def _install(self, groups: Options, states: Sequence[Any], log: list[list[Any]]) -> None:
        for place, options in groups.items():
            self._assign(place, options)
        for scheduler, state in zip(self.schedulers, states, strict=True):
            scheduler.load_state_dict(state)
        self._log = log
        self._known = self._options()
        self._used = {}


def by_place(groups: Iterable[Sequence[dict[str, Any]]]) -> Options:
    """Each optimizer's `param_groups` as one dict."""
    return {(i, n): group for i, each in enumerate(groups) for n, group in enumerate(each)}


def reported_options(groups: Iterable[Mapping[str, Any]]) -> dict[str, float]:
    """The options that a result shows. Groups after the first get the suffixes _1, _2 and so on."""
    return {
        f"{name}_{number}" if number else name: float(value)
        for number, options in enumerate(groups)
        for name in _REPORTED
        if is_number(value := plain(options.get(name)))
    }


def _options_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: value.item() if isinstance(value, torch.Tensor) and not value.ndim else value
        for name, value in group.items()
        if name not in ("params", "param_names")
    }


def _differs(value: Any, known: Any) -> bool:
    return value is not known and plain(value) != plain(known)


def _base_rate(options: Mapping[str, Any]) -> float:
    return float(options.get("initial_lr", options["lr"]))


def _scheduler_states(states: Sequence[Any]) -> list[Any]:
    """None stands for a state that a checkpoint cannot hold. The log then restores it."""
    kept = []
    for state in states:
        try:
            kept.append(encode(state, "A scheduler's state"))
        except CheckpointError:
            kept.append(None)
    return kept


def _sort_by_moment(schedulers: Sequence[Any], frequency: str | None) -> dict[str, list[int]]:
    due: dict[str, list[int]] = {}
    for index, scheduler in enumerate(schedulers):
        name, moment = type(scheduler).__name__, frequency
        if isinstance(scheduler, ReduceLROnPlateau) and frequency != "manual":
            moment = "validation"
            if scheduler.mode != "min":
                raise SettingsError(
                    f"{name}(mode='max') would be given val_loss. Use mode='min', or set "
                    "scheduler_step_freq='manual' and step it with your own metric."
                )
        if moment is None:
            raise SettingsError(
                f"scheduler_step_freq is missing, so nothing would step the {name}. Set it to "
                "'batch', 'epoch', 'validation' or 'manual'."
            )
        due.setdefault(moment, []).append(index)
    return due

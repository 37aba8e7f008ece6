"""Stepping the schedulers, and the log that lets a restore rebuild them under another config.

The log holds two kinds of entries, in order:

- `["step", scheduler indexes, args, kwargs, times]`
- `["set", {(optimizer, group, option): value}]`, for options that something else changed: the
  user's code, the optimizer itself, or a plateau scheduler, whose cuts depend on past losses.
"""

import copy
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from tune_sgd.checkpoint.encoding import decode, encode
from tune_sgd.errors import CheckpointError, SettingsError
from tune_sgd.settings.checks import accepts
from tune_sgd.utils.metrics import is_number, plain

#: The options of each parameter group, by its place: (optimizer index, group index).
Options = dict[tuple[int, int], dict[str, Any]]
#: For each group, the saved group that held its parameters.
Ancestors = Mapping[tuple[int, int], tuple[int, int]]

_REPORTED = ("lr", "momentum", "weight_decay")
_PLATEAU_PROGRESS = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")


class Schedule:
    """Steps a run's schedulers at the right moments, and logs every change of an option."""

    def __init__(
        self, optimizers: Sequence[Optimizer], schedulers: Sequence[Any], frequency: str | None
    ) -> None:
        self.optimizers = optimizers
        self.schedulers = schedulers
        self.frequency = frequency
        self._due = _sort_by_moment(schedulers, frequency)
        self._takes_metric = [not accepts(scheduler.step, 0) for scheduler in schedulers]
        self._built = self._options()
        self._built_schedulers = self.scheduler_states()
        self._by_optimizer = _sort_by_optimizer(optimizers, schedulers, self._due.get("update", []))
        self._updates = 0
        #: Whether the last `load` found this schedule built exactly like the saved one.
        self.is_as_saved = False
        self._known = self._options()
        self._used: Options = {}
        self._log: list[list[Any]] = []
        self._stepping = False
        #: Makes the metric that the user passes to a plateau scheduler equal on all ranks.
        self.reduce: Callable[[Any], Any] = lambda metric: metric
        for index, scheduler in enumerate(schedulers):
            self._intercept(index, scheduler)
        for optimizer in optimizers:
            # Quiets torch's warning of a scheduler that steps first, which a replay does on
            # purpose, as does fp16 when it skips a first update.
            optimizer._opt_called = True  # type: ignore[attr-defined]

    def follows(self, *moments: str) -> bool:
        """Whether any scheduler is stepped at one of these moments."""
        return any(self._due.get(moment) for moment in moments)

    def incomplete_states(self) -> dict[int, Collection[str]]:
        """For each scheduler whose `state_dict` misses attributes, the names that it does hold."""
        found: dict[int, Collection[str]] = {}
        for index, state in enumerate(self._built_schedulers):
            scheduler = self.schedulers[index]
            is_stock = type(scheduler).__mro__[1].__module__.startswith("torch.")
            left_out = getattr(scheduler, "__dict__", {}).keys() - {"optimizer", *(state or ())}
            if state is None or (left_out and not is_stock):
                found[index] = list(state or ())
        return found

    def note_use(self, index: int) -> None:
        """Records the options that the optimizer `index` is about to step with."""
        for number, group in enumerate(self.optimizers[index].param_groups):
            self._used[index, number] = {name: plain(group.get(name)) for name in _REPORTED}

    def tick_update(self, index: int) -> None:
        """Called after each step of the optimizer `index`."""
        # Under fp16 a fused optimizer is called even for a step that it then skips.
        if self._by_optimizer and getattr(self.optimizers[index], "found_inf", False):
            return
        self._updates += index == 0
        if index in self._by_optimizer:
            self.tick("update", due=self._by_optimizer[index])

    def tick(self, moment: str, metric: float | None = None, due: list[int] | None = None) -> None:
        """Steps the schedulers that are due at this moment."""
        due = due or self._due.get(moment)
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
        """The learning rates and other reported options, as the last step used them."""
        return reported_options((self._options() | self._used).values())

    def state_dict(self) -> dict[str, Any]:
        self._note_changes()
        return {
            "frequency": self.frequency,
            "built": encode(self._built, "An optimizer's options"),
            "built_schedulers": self._built_schedulers,
            "log": encode(self._log, "The arguments of scheduler.step()"),
            "options": encode(self._options(), "An optimizer's options"),
            "used": self._used,
            "updates": self._updates,
        }

    def scheduler_states(self) -> list[Any]:
        """Each scheduler's encoded state, or None if only a replay of the log can restore it."""
        return [_encoded_state(scheduler) for scheduler in self.schedulers]

    def load(
        self,
        saved: Mapping[str, Any],
        states: Sequence[Any],
        unchanged: bool,
        ancestors: Ancestors,
        position: Mapping[str, int],
    ) -> None:
        """Takes over a saved schedule, or replays its steps if this one was built differently.

        Args:
            saved: From `state_dict`, decoded.
            states: From `scheduler_states`.
            unchanged: Whether the config and the parameter groups are the saved ones.
            ancestors: For each parameter group, the saved group that held its parameters.
            position: The steps that a scheduler of each frequency has taken.
        """
        own = decode(self.state_dict())
        keys = ("frequency", "built", "built_schedulers")
        self.is_as_saved = unchanged and all(plain(own[k]) == plain(saved[k]) for k in keys)
        before = self._options(), self.scheduler_states(), self._log
        try:
            if not self.is_as_saved or None in states:
                self._replay(saved, states, ancestors, position)
            if self.is_as_saved:
                self._install(saved["options"], states, saved["log"])
        except Exception:
            self._install(*before)
            raise
        self._used = dict(saved.get("used", {})) if self.is_as_saved else {}
        self._updates = position["update"]

    def _replay(
        self,
        saved: Mapping[str, Any],
        states: Sequence[Any],
        ancestors: Ancestors,
        position: Mapping[str, int],
    ) -> None:
        """Goes from the options that the creators built to the saved position."""
        self._install(copy.deepcopy(self._built), self._built_schedulers, [])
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
                vars(scheduler).update({name: decode(state[name]) for name in _PLATEAU_PROGRESS})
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

    def _replay_changes(
        self, changes: Mapping[tuple[int, int, str], Any], was_built: Options, ancestors: Ancestors
    ) -> None:
        """Applies a "set" entry. A rate keeps its ratio to the built one, which may differ now."""
        for place, ancestor in ancestors.items():
            old = was_built[ancestor]
            new = self._built[place]
            for (*where, name), value in changes.items():
                if tuple(where) != ancestor:
                    continue
                if name == "lr" and base_rate(old) not in (0, base_rate(new)):
                    self._assign(place, {name: value / base_rate(old) * base_rate(new)})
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
                if isinstance(scheduler, ReduceLROnPlateau):
                    metric = args[0] if args else kwargs.pop("metrics", None)
                    args = args if metric is None else (self.reduce(metric), *args[1:])
                self._step([index], args, kwargs)
            else:
                raise SettingsError(
                    f"The operator called scheduler.step(), but with scheduler_step_freq="
                    f"{self.frequency!r} it is stepped for you, also in your own loop. Remove the "
                    "call, or set scheduler_step_freq='manual'."
                )

        # Overrides in a subclass, because an attribute would enter the scheduler's state_dict().
        scheduler.__class__ = type(original.__name__, (original,), {"step": step})

    def _options(self) -> Options:
        groups = by_place(optimizer.param_groups for optimizer in self.optimizers)
        return {place: _options_of(group) for place, group in groups.items()}

    def _note_changes(self) -> None:
        """Logs the options that anything but a logged step has changed since the last call."""
        now = self._options()
        changes = {}
        for place, options in now.items():
            # All options of a new group are logged as set, so that a replay ignores earlier steps.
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
            if state is not None:
                scheduler.load_state_dict(decode(state, scheduler.state_dict()))
        self._log = log
        self._known = self._options()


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


def base_rate(options: Mapping[str, Any]) -> float:
    """A parameter group's learning rate before any scheduler changed it."""
    return float(options.get("initial_lr", options["lr"]))


def _encoded_state(scheduler: Any) -> Any:
    try:
        return copy.deepcopy(encode(scheduler.state_dict(), "A scheduler's state"))
    except CheckpointError:
        return None


def _sort_by_optimizer(
    optimizers: Sequence[Optimizer], schedulers: Sequence[Any], due: list[int]
) -> dict[int, list[int]]:
    found: dict[int, list[int]] = {}
    for index in due:
        own = getattr(schedulers[index], "optimizer", None)
        if own not in optimizers and len(optimizers) > 1:
            raise SettingsError(
                f"With scheduler_step_freq='update', {type(schedulers[index]).__name__} needs an "
                "attribute `optimizer` that says which of the optimizers it follows."
            )
        found.setdefault(optimizers.index(own) if own in optimizers else 0, []).append(index)
    return found


def _sort_by_moment(schedulers: Sequence[Any], frequency: str | None) -> dict[str, list[int]]:
    due: dict[str, list[int]] = {}
    for index, scheduler in enumerate(schedulers):
        name = type(scheduler).__name__
        moment = frequency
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
                "'batch', 'update', 'epoch', 'validation' or 'manual'."
            )
        due.setdefault(moment, []).append(index)
    return due

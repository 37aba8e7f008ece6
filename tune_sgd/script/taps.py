"""Hearing what a script logs by its own means: printed lines, wandb, TensorBoard and trainers."""

import functools
import importlib
import io
import sys
from collections.abc import Callable, Mapping
from typing import Any

from tune_sgd.script.messages import PrintedMetrics
from tune_sgd.script.reporting import Reporter
from tune_sgd.utils.wrapping import when_imported


def install(reporter: Reporter, printed: PrintedMetrics, config: Mapping[str, Any]) -> None:
    """For the rest of this process. A library is tapped as the script imports it."""
    sys.stdout = sys.__stdout__ = _Stream(1, reporter, printed)  # type: ignore[misc]
    sys.stderr = sys.__stderr__ = _Stream(2, reporter, printed)  # type: ignore[misc]
    taps: dict[str, Callable[..., None]] = {
        "wandb": functools.partial(_tap_wandb, config=config),
        "torch.utils.tensorboard.writer": _tap_tensorboard,
        "tensorboardX.writer": _tap_tensorboard,
        "transformers.trainer_callback": _tap_transformers,
        "lightning.fabric.loggers.csv_logs": _tap_lightning,
        "lightning_fabric.loggers.csv_logs": _tap_lightning,
    }
    for name, tap in taps.items():
        when_imported(name, functools.partial(tap, reporter=reporter))


class _Stream(io.TextIOWrapper):
    """The replica reads printed metrics from the output. This only makes the script wait there."""

    def __init__(self, fd: int, reporter: Reporter, printed: PrintedMetrics) -> None:
        binary = open(fd, "wb", closefd=False)  # noqa: SIM115
        super().__init__(binary, "utf-8", "backslashreplace", line_buffering=True)
        self._reporter = reporter
        self._printed = printed
        self._line = ""

    def write(self, text: str) -> int:
        *ends, rest = text.split("\n")
        for end in ends:
            keys = self._printed.of(self._line + end)
            self._line = ""
            if keys:
                self._reporter.before_values(keys)
            super().write(f"{end}\n")
            if keys:
                self._reporter.after_values(keys)
        # A progress bar never ends its line.
        self._line = (self._line + rest)[-10_000:]
        super().write(rest)
        return len(text)


def _after(owner: Any, name: str, hear: Callable[..., None]) -> None:
    """Calls `hear` with the arguments of each call of `owner.name`, once that has logged them."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def tapped(*args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        hear(*args, **kwargs)
        return result

    setattr(owner, name, tapped)


def _tap_tensorboard(module: Any, reporter: Reporter) -> None:
    def scalar(self: object, tag: str, scalar_value: Any, *_: Any, **__: Any) -> None:
        reporter.add("tensorboard", {tag: scalar_value})

    def scalars(self: object, main_tag: str, tag_scalar_dict: Any, *_: Any, **__: Any) -> None:
        reporter.add("tensorboard", {f"{main_tag}/{k}": v for k, v in tag_scalar_dict.items()})

    _after(module.SummaryWriter, "add_scalar", scalar)
    _after(module.SummaryWriter, "add_scalars", scalars)


def _tap_wandb(wandb: Any, reporter: Reporter, config: Mapping[str, Any]) -> None:
    def logged(data: Any = None, *_: Any, **__: Any) -> None:
        reporter.add("wandb", data or {})

    def started(*_: Any, **__: Any) -> None:
        run = wandb.run
        if run is None or hasattr(run.log, "hears"):
            return
        reporter.send(uses_wandb=True)
        # wandb does this by itself, unless it is disabled.
        run.config.merge_locked(dict(config), user="sweep", _allow_val_change=True)
        if not run.disabled:  # A disabled run logs to its summary.
            _after(run, "log", logged)
            run.log.hears = True
            wandb.log = run.log

    _after(wandb, "init", started)
    summary = sys.modules["wandb.sdk.wandb_summary"].SummaryDict
    _after(summary, "update", lambda self, d: reporter.add("summary", d))
    disabled = importlib.import_module("wandb.sdk.lib.disabled").SummaryDisabled
    _after(disabled, "update", lambda self, d: logged(d))
    _after(disabled, "__setitem__", lambda self, key, value: logged({key: value}))


def _tap_transformers(module: Any, reporter: Reporter) -> None:
    def logged(self: object, args: object, state: object, control: object, logs: Any) -> None:
        reporter.add("transformers", logs)

    _after(module.CallbackHandler, "on_log", logged)


def _tap_lightning(module: Any, reporter: Reporter) -> None:
    """Lightning's default logger, where TensorBoard is not installed."""

    def logged(self: object, metrics: Any, *_: Any, **__: Any) -> None:
        reporter.add("lightning", metrics)

    _after(module.CSVLogger, "log_metrics", logged)

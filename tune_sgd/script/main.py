"""What runs in a script's own process: it prepares that fork, and runs the script as `__main__`."""

import faulthandler
import functools
import os
import random
import runpy
import signal
import sys
import time
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from tune_sgd.script import reporting, taps
from tune_sgd.script.command import python_arguments
from tune_sgd.script.messages import PrintedMetrics
from tune_sgd.script.mirror import Mirror
from tune_sgd.utils import tracker_runs

#: Makes the script print where it stands.
STACK_SIGNAL = signal.SIGUSR2


@dataclass(frozen=True)
class Launch:
    """All that one rank's script needs."""

    words: list[str]
    variables: Mapping[str, str]
    config: Mapping[str, Any]
    mirror: Mirror
    patterns: Mapping[str, str]
    #: The sweep's metrics.
    awaited: list[str]
    rank: int
    seed: int
    #: The port on which the replicas hold a store for the script's process group, as torchrun does.
    port: int
    #: The name of its run in wandb or MLflow.
    run_id: str


def run(launch: Launch, output: int, answers: int) -> None:
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.environ.clear()
    os.environ.update(launch.variables)
    os.chdir(launch.mirror.inside)
    arguments = python_arguments(launch.words)
    if arguments is None:
        try:
            os.execvp(launch.words[0], launch.words)
        except OSError as error:
            sys.exit(f"Cannot run {launch.words[0]}: {error.strerror}.")
    reporter = reporting.Reporter(output, answers, launch.awaited, not launch.rank)
    reporting.current = reporter
    taps.install(reporter, PrintedMetrics(launch.patterns), launch.config)
    tracker_runs.continue_run(launch.run_id)
    register_optimizer_step_pre_hook(reporter.before_update)
    _watch_joining(reporter, launch.port)
    faulthandler.register(STACK_SIGNAL, output)
    launch.mirror.redirect_writes()
    # All forks would draw alike. A script that seeds itself overrides this.
    random.seed(launch.seed)
    np.random.seed(launch.seed % 2**32)
    torch.manual_seed(launch.seed)
    try:
        _run_as_main(arguments)
    except Exception as error:
        reporter.send(failed_at=time.time())
        _print_from_script(error)
        sys.exit(1)


def _run_as_main(arguments: list[str]) -> None:
    is_module = arguments[0] == "-m"
    program = arguments[is_module] if is_module else os.path.abspath(arguments[0])
    folder = Path.cwd() if is_module else Path(program).parent
    sys.argv = [program, *arguments[1 + is_module :]]
    sys.path.insert(0, str(folder))
    sys.dont_write_bytecode = True
    # The script's neighbours win over modules of their names that torch happens to have imported.
    for name in {each.stem for each in folder.glob("*.py")} & sys.modules.keys():
        if name != "__main__" and name not in sys.builtin_module_names:
            del sys.modules[name]
    if is_module:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(program, run_name="__main__")


def _watch_joining(reporter: reporting.Reporter, port: int) -> None:
    """Tells the replica that the script joins a group, and points that at the replicas' store."""
    original = torch.distributed.init_process_group
    groups = []

    @functools.wraps(original)
    def init_process_group(
        backend: Any = None, init_method: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        reporter.send(has_joined=True)
        # A script may name an address of its own, where it then listens itself.
        is_ours = init_method in (None, "env://") and os.getenv("MASTER_PORT") == str(port)
        os.environ["TORCHELASTIC_USE_AGENT_STORE"] = str(is_ours)
        original(backend, init_method, *args, **kwargs)
        # If a DDP model is the last to hold a gloo group, freeing that model can deadlock on the
        # interpreter's lock, just as the script ends.
        groups.append(torch.distributed.group.WORLD)

    torch.distributed.init_process_group = init_process_group
    torch.distributed.distributed_c10d.init_process_group = init_process_group
    sys.modules["torch.distributed.device_mesh"].init_process_group = init_process_group  # type: ignore[attr-defined]


def _print_from_script(error: Exception) -> None:
    """Without the frames above the script, as Python itself would."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames)

"""`ScriptRunner`: runs the user's script in a process of its own, one result at a time."""

import contextlib
import difflib
import os
import queue
import signal
import time
from typing import Any, NamedTuple

from tune_sgd.checkpoint.encoding import split_config
from tune_sgd.checkpoint.file import common_fields
from tune_sgd.distributed.communicator import Communicator
from tune_sgd.distributed.rank_info import LOOPBACK
from tune_sgd.distributed.rendezvous import Rendezvous
from tune_sgd.errors import SettingsError
from tune_sgd.runners.base import Runner
from tune_sgd.script import launching
from tune_sgd.script.command import python_arguments
from tune_sgd.script.main import Launch
from tune_sgd.script.process import ScriptProcess, start_server
from tune_sgd.script.rows import Rows, has_diverged
from tune_sgd.script.settings import FAILURE, ScriptSettings
from tune_sgd.settings.spec import RunSpec
from tune_sgd.training.results import Moment, Result, ResultBuilder, Work, facts
from tune_sgd.utils import memory
from tune_sgd.utils.metrics import NO_METRIC, NOTHING_NEW

#: How often the ranks tell each other of their scripts, while there is no result.
_TICK_S = 0.1
#: How long the rank that failed first may take to end, and a script to print its stack.
_SETTLE_S = 1.0
#: The error that has ended a script is among so many lines. An earlier one was survived.
_LAST_LINES = 8


class _Status(NamedTuple):
    """How one rank's script stands."""

    has_row: bool
    has_ended: bool
    #: None while it runs, and if it was lost.
    exit_status: int | None
    is_silent: bool


class ScriptRunner(Runner[ScriptSettings]):
    """A script has no checkpoint. To go on, it runs again and its first results are passed over."""

    checkpoint_fields = ("script",)

    def __init__(self, comm: Communicator) -> None:
        super().__init__(comm)
        self._server = start_server()
        self._script: ScriptProcess | None = None
        self._store = Rendezvous()

    def set_up(self, spec: RunSpec[ScriptSettings], state: dict[str, Any] | None) -> None:
        comm = self.comm
        self._spec = spec
        address = LOOPBACK if comm.size == 1 else os.environ["MASTER_ADDR"]
        port = None if comm.rank else self._store.listen(address, spec.pool.timeout_s)
        launch = launching.launch_for(spec, comm, address, comm.gather(port)[0])
        folder = launch.mirror.trial_folder
        if not comm.rank:
            self._prepare_folder(launch)
        comm.gather(None)
        # Another machine has the first rank's folder only if they share their storage.
        if launch.variables["LOCAL_RANK"] == "0" and not launch.mirror.inside.is_dir():
            self._prepare_folder(launch)
        comm.gather(None)
        log = folder / (f"stdout.rank{comm.rank}.log" if comm.rank else "stdout.log")
        self._kills = memory.KernelKills()
        self._script = ScriptProcess(self._server, launch, log)
        self._is_forked = python_arguments(launch.words) is not None
        self._rows = Rows(launch.awaited)
        self._results = ResultBuilder(spec.trial, comm.rank)
        self._last: Result = {}
        self._count = 0
        self._to_pass_over: int = state["script"]["results"] if state else 0
        self._is_waiting = False
        self._has_ended = False

    def iterate(self) -> Result:
        start = time.perf_counter()
        while True:
            result = self._next_result(start)
            self._count += 1
            if self._count > self._to_pass_over or result.get("done") or FAILURE in result:
                return result

    def state_dict(self, wanted: bool) -> dict[str, Any] | None:
        if not wanted:
            return None
        config = split_config(self._spec.load_config())
        fields = common_fields([], self._spec.seed, config, self._results.diverged, [])
        return fields | {"script": {"results": max(self._count, self._to_pass_over)}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.tear_down()
        self.set_up(self._spec, state)

    def tear_down(self) -> None:
        script = self._script
        self._script = None
        if script is not None:
            if script.facts.get("uses_wandb"):
                launching.write_command(self._spec, self.comm.size, uses_wandb=True)
            script.close(self._is_waiting)

    def _prepare_folder(self, launch: Launch) -> None:
        launch.mirror.create()
        launching.write_files(launch)
        launching.write_command(self._spec, self.comm.size, uses_wandb=False)

    def _next_result(self, start: float) -> Result:
        """Collective. Only rank 0's result has the metrics."""
        script = self._script
        if script is None:
            return self._last | {"done": True, NOTHING_NEW: True}
        asked_at = time.monotonic()
        # One that has run ahead may have been killed already, so it keeps the earlier count.
        if self._is_waiting:
            self._kills = memory.KernelKills()
        while True:
            self._listen(script)
            ranks = self.comm.gather(self._status(script, asked_at))
            failed = [n for n, rank in enumerate(ranks) if rank.has_ended and rank.exit_status != 0]
            is_over = all(rank.has_ended for rank in ranks) and not failed
            is_stuck = all(rank.is_silent or rank.has_ended for rank in ranks) and not is_over
            # The last result waits for all ranks, so that it can end the trial.
            if ranks[0].has_row and (failed or is_stuck or is_over or not ranks[0].has_ended):
                return self._result(script, start, is_over)
            if failed or is_stuck:
                return self._failure(script, ranks, failed)
            if is_over:
                return self._last_result(script)

    def _listen(self, script: ScriptProcess) -> None:
        """Takes the script's messages until a row is complete, or for one tick."""
        rows = self._rows
        deadline = time.monotonic() + _TICK_S * (not self.comm.rank)
        with contextlib.suppress(queue.Empty):
            # After its end, this only waits out the tick.
            while not rows.complete or self._has_ended:
                if self._is_waiting:
                    self._is_waiting = False
                    script.go_on()
                message = script.messages.get(timeout=max(0, deadline - time.monotonic()))
                if "values" in message:
                    rows.add(message["source"], message["values"])
                # Nothing makes another program wait, so its row must not.
                if "values" not in message or not self._is_forked:
                    rows.close()
                self._is_waiting = "waits" in message
                if "status" in message:
                    self._has_ended = True
                    return

    def _status(self, script: ScriptProcess, asked_at: float) -> _Status:
        pool = self._spec.pool
        patience_s = pool.start_timeout_s if script.last_heard is None else pool.timeout_s
        is_silent = time.monotonic() > max(asked_at, script.last_heard or 0) + patience_s
        if is_silent:
            self._rows.close()
        has_row = bool(self._rows.complete) and not self.comm.rank
        return _Status(has_row, self._has_ended, script.facts.get("status"), is_silent)

    def _result(self, script: ScriptProcess, start: float, is_over: bool) -> Result:
        """Collective."""
        rows = self._rows
        has_joined = script.facts.get("has_joined") or not self._is_forked
        has_joined, is_last = self.comm.gather((has_joined, len(rows.complete) == 1))[0]
        if self.comm.size > 1 and not has_joined:
            raise SettingsError(
                f"The script joins no process group, so its {self.comm.size} workers would each do "
                "the same work. Set num_workers=1, or call init_process_group, as for torchrun."
            )
        row = rows.complete.popleft() if rows.complete else {}
        is_done = is_over and is_last
        # What comes after the last score, such as a test score, belongs to the last result.
        row = rows.open | row if is_done else row
        self._results.diverged = has_diverged(row, self._spec.trial.metrics)
        moment = Moment(self._count + 1, script.facts.get("steps", 0))
        known = facts(
            Work(moment, training_s=time.perf_counter() - start), self.comm, self._spec.seed, {}
        )
        self._last = self._results.build(row, known) | {"done": is_done}
        if is_done:
            self.tear_down()
        return self._last

    def _last_result(self, script: ScriptProcess) -> Result:
        """Collective. All scripts have ended well, and no row is left."""
        self.tear_down()
        if not self._last:
            return {FAILURE: self._no_metric(script)}
        news = {k: v for k, v in self._rows.open.items() if k not in self._results.keys}
        return self._last | news | {"done": True} | ({} if news else {NOTHING_NEW: True})

    def _no_metric(self, script: ScriptProcess) -> str:
        wanted = [key for key in self._spec.trial.metrics if key not in self._rows.sources]
        logged = [*self._rows.sources]
        close = [guess for key in wanted for guess in difflib.get_close_matches(key, logged, 1)]
        patterns = [each for key, each in self._spec.settings.metrics.items() if key in wanted]
        fix = "If it prints the metric, give --pattern or `metrics`. Or call tune_sgd.report."
        fix = f"No line matched the pattern {patterns[0]}" if patterns else fix
        return (
            f"{NO_METRIC} {wanted} is logged, and the script has ended. It logged "
            f"{logged or 'no number'}." + f" Did you mean {close}?" * bool(close) + f" {fix}\n"
            f"The end of {script.log}:\n\n{script.tail()}"
        )

    def _failure(self, script: ScriptProcess, ranks: list[_Status], failed: list[int]) -> Result:
        """Collective. Of several ranks that have failed, the first has made the others fail."""
        if not failed and self._is_forked:
            script.show_stack()
        time.sleep(_SETTLE_S * (self.comm.size > 1 or not failed))
        own = script.facts.get("status"), script.facts.get("failed_at")
        tail = f"The end of {script.log}:\n\n{script.tail()}"
        last_lines = "\n".join(tail.splitlines()[-_LAST_LINES:])
        is_killed = memory.may_be_kill(last_lines, own[0] == -signal.SIGKILL)
        is_full = memory.is_refused_allocation(last_lines) or (
            is_killed and self._kills.has_risen()
        )
        status, times, tails, full = zip(*self.comm.gather((*own, tail, is_full)), strict=True)
        self.tear_down()
        if not failed:
            running = [n for n, rank in enumerate(ranks) if not rank.has_ended]
            return {
                FAILURE: f"The script is stuck: it has neither printed, logged nor updated weights "
                f"for timeout_s={self._spec.pool.timeout_s:g}. Raise that if it is only slow. "
                + "\n\n".join(tails[rank] for rank in running)
            }
        raised = [rank for rank, moment in enumerate(times) if moment is not None]
        # A rank that was killed or has called `sys.exit` raised nothing, but its peers then do.
        quiet = [rank for rank, code in enumerate(status) if code and times[rank] is None]
        rank = quiet[0] if quiet else min(raised, key=times.__getitem__, default=failed[0])
        where = f" on rank {rank}" * (self.comm.size > 1)
        message = f"The script {_how_it_ended(status[rank])}{where}. {tails[rank]}"
        return {FAILURE: memory.explained(message) if full[rank] else message}


def _how_it_ended(status: int | None) -> str:
    if status is None:
        return "has failed"
    if status > 0:
        return f"ended with status {status}"
    cause = " (as when memory runs out)" * (status == -signal.SIGKILL)
    return f"was killed by {signal.Signals(-status).name}{cause}"

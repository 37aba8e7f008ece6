"""`PausedRunner`: runs a training loop that others own, and pauses it at each result."""

import abc
import os
import time
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import torch

from tune_sgd.distributed.communicator import Communicator
from tune_sgd.runners.base import Runner
from tune_sgd.runners.paused_thread import JobThread, PausedThread
from tune_sgd.settings.spec import RunSpec
from tune_sgd.training import health
from tune_sgd.training.lockstep_run import LockstepRun
from tune_sgd.training.results import Moment, Result, Work

_S = TypeVar("_S")


class PausedCall(abc.ABC, Generic[_S]):
    """One call of the user's training code, which must call `thread.pause` at each result."""

    def __init__(
        self,
        spec: RunSpec[_S],
        saved: dict[str, Any] | None,
        group: Communicator,
        thread: JobThread,
    ) -> None:
        self.spec = spec
        self.config = spec.load_config()
        self.seed: int = saved["seed"] if saved else spec.seed
        #: The checkpoint to go on from, for as long as it has yet to be loaded.
        self.saved = saved
        self.thread = PausedThread(self._run, group.device, thread)

    @abc.abstractmethod
    def _run(self) -> None:
        """Calls the user's code. It runs in the thread."""

    @abc.abstractmethod
    def iterate(self) -> Result:
        """Collective. Advances the thread to the next result."""

    @abc.abstractmethod
    def state_dict(self, wanted: bool) -> dict[str, Any] | None:
        """Collective. See `Runner.state_dict`."""

    @abc.abstractmethod
    def models(self) -> list[torch.nn.Module]: ...

    def start(self) -> None:
        """Runs the user's code up to its first pause, where all is built and restored."""
        self.thread.advance()

    def export(self, folder: Path) -> None:
        """Collective. Rank 0 writes the files that a framework's own loader opens."""

    def detach(self) -> None:
        """See `Runner.detach`."""

    def attach(self, group: Communicator) -> None:
        """See `Runner.attach`."""

    def close(self) -> None:
        self.thread.stop()


class LockstepCall(PausedCall[_S]):
    """A call whose gradients, batches and optimizers are handled by its `run`."""

    run: LockstepRun

    @abc.abstractmethod
    def take_metrics(self) -> dict[str, Any]:
        """Collective. What the user's code has reported since the last call."""

    @abc.abstractmethod
    def limit(self) -> Moment:
        """Where the loop would end. Either count may be infinite."""

    def moment(self) -> Moment:
        return self.run.state.moment

    def has_news(self, metrics: dict[str, Any]) -> bool:
        """Whether a call that has returned with these metrics is worth another row."""
        return bool(metrics)

    def iterate(self) -> Result:
        run = self.run
        results = run.state.results
        if results.diverged:
            done = results.skip(results.moment if self.thread.has_ended else self.limit())
            return results.build({}, run.state.facts(Work(results.moment))) | {"done": done}
        start = time.perf_counter()
        self.thread.advance()
        run.comm.at("a result")
        metrics = self.take_metrics()
        work = self._take_work(time.perf_counter() - start)
        ranks = run.comm.gather((health.weight_norms(self.models()), metrics))
        norms, reported = zip(*ranks, strict=True)
        results.judge(health.weights_are_finite(norms, self.models()), *reported)
        facts = run.state.facts(work)
        return results.take(metrics, facts, self.thread.has_ended, self.has_news(metrics))

    def models(self) -> list[torch.nn.Module]:
        return self.run.strategy.models

    def detach(self) -> None:
        self.run.detach()

    def attach(self, group: Communicator) -> None:
        self.run.attach(group)

    def close(self) -> None:
        super().close()
        self.run.train_on(None)  # An error may have ended the loop inside a step.

    def _take_work(self, elapsed_s: float) -> Work:
        run = self.run
        evaluation_s = min(run.evaluation_s, elapsed_s)
        work = Work(self.moment(), run.samples, elapsed_s - evaluation_s, evaluation_s)
        run.samples = 0
        run.evaluation_s = 0.0
        return work


class PausedRunner(Runner[_S]):
    """Holds one `PausedCall` at a time. A restore calls the user's code again from its top."""

    call_class: ClassVar[type[PausedCall[Any]]]
    #: Prefixes of the environment variables that a framework sets, and would read in later runs.
    variables: ClassVar[tuple[str, ...]] = ()

    def __init__(self, comm: Communicator) -> None:
        super().__init__(comm)
        self._call: PausedCall[_S] | None = None
        self._thread = JobThread()
        self._environment = self._variables()

    def set_up(self, spec: RunSpec[_S], state: dict[str, Any] | None) -> None:
        self._spec = spec
        self._call = self._new_call(spec, state)
        self._call.start()

    def iterate(self) -> Result:
        return self._live_call().iterate()

    def state_dict(self, wanted: bool) -> dict[str, Any] | None:
        return self._live_call().state_dict(wanted)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.tear_down()
        self.set_up(self._spec, state)

    def write_own_format(self, folder: Path) -> None:
        self._live_call().export(folder)

    def tear_down(self) -> None:
        self.detach()
        self._close_call()
        for name in self._variables():
            del os.environ[name]
        os.environ.update(self._environment)

    def detach(self) -> None:
        if self._call is not None:
            self._call.detach()

    def attach(self, comm: Communicator) -> None:
        super().attach(comm)
        if self._call is not None:
            self._call.attach(comm)

    def models(self) -> list[torch.nn.Module]:
        return [] if self._call is None else self._call.models()

    def loop_thread(self) -> int | None:
        return self._thread.ident

    def _new_call(self, spec: RunSpec[_S], state: dict[str, Any] | None) -> PausedCall[_S]:
        return self.call_class(spec, state, self.comm, self._thread)

    def _close_call(self) -> None:
        call = self._call
        self._call = None
        if call is not None:
            call.close()

    def _live_call(self) -> PausedCall[_S]:
        assert self._call is not None, "set_up comes first"
        return self._call

    def _variables(self) -> dict[str, str]:
        return {key: value for key, value in os.environ.items() if key.startswith(self.variables)}

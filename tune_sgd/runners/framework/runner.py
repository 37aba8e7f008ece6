"""`FrameworkRunner`: holds one `Fit` at a time, and clears what that leaves in the process."""

import os
from pathlib import Path
from typing import Any, ClassVar

from tune_sgd.distributed.communicator import Communicator
from tune_sgd.runners.base import Runner
from tune_sgd.runners.framework.fit import Fit
from tune_sgd.runners.paused_thread import LoopThread
from tune_sgd.settings.spec import RunSpec


class FrameworkRunner(Runner[Any]):
    fit_class: ClassVar[type[Fit[Any]]]
    #: How the environment variables begin that the framework sets, and reads in later runs.
    variables: ClassVar[tuple[str, ...]]
    _fit: Fit[Any] | None = None

    def __init__(self, comm: Communicator) -> None:
        super().__init__(comm)
        self._thread = LoopThread()
        self._environment = self._variables()

    def set_up(self, spec: RunSpec[Any], state: dict[str, Any] | None) -> None:
        self._spec, self._fit = spec, self.fit_class(spec, state, self.comm, self._thread)
        self._fit.has_returned = self._fit.thread.advance()

    def iterate(self) -> dict[str, Any]:
        return self._live_fit().iterate()

    def state_dict(self, wanted: bool) -> dict[str, Any] | None:
        return self._live_fit().state_dict(wanted)

    def write_own_format(self, folder: Path) -> None:
        self._live_fit().export(folder)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.tear_down()
        self.set_up(self._spec, state)

    def tear_down(self) -> None:
        self.detach()
        fit, self._fit = self._fit, None
        if fit is not None:
            fit.thread.stop()
        for name in self._variables():
            del os.environ[name]
        os.environ.update(self._environment)

    def detach(self) -> None:
        if self._fit is not None:
            self._fit.comm.group = None
            # Loader subprocesses are forks, with copies of the group's sockets.
            for loader in self._fit.loaders:
                loader.stop_subprocesses()

    def attach(self, comm: Communicator) -> None:
        super().attach(comm)
        if self._fit is not None and comm.size > 1:
            self._fit.comm.group = comm

    def models(self) -> list[Any]:
        return self._live_fit().strategy.models

    def loop_thread(self) -> int | None:
        return self._thread.ident

    def _live_fit(self) -> Fit[Any]:
        assert self._fit is not None, "set_up comes first"
        return self._fit

    def _variables(self) -> dict[str, str]:
        return {key: value for key, value in os.environ.items() if key.startswith(self.variables)}

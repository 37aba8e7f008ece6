"""`FunctionRunner`: runs the user's function in a thread, and pauses it at each result."""

import time
from typing import Any

from tune_sgd.checkpoint.encoding import split_config
from tune_sgd.distributed.communicator import Communicator
from tune_sgd.runners.base import Runner
from tune_sgd.runners.function import guards, section
from tune_sgd.runners.function.cache import Cache
from tune_sgd.runners.function.context import TrialContext
from tune_sgd.runners.function.loop import Hooks, Loop
from tune_sgd.runners.function.prepared import Prepared
from tune_sgd.runners.function.results import Results
from tune_sgd.runners.function.settings import FunctionSettings
from tune_sgd.runners.paused_thread import LoopThread, PausedThread
from tune_sgd.settings.groups import DataSettings
from tune_sgd.settings.spec import RunSpec
from tune_sgd.strategies.after_backward import AfterBackwardStrategy


class _Call(Hooks):
    """One call of the function. It first pauses as its loop begins, and then at each result."""

    section: section.Section

    def __init__(
        self,
        spec: RunSpec[FunctionSettings],
        saved: dict[str, Any] | None,
        group: Communicator,
        cache: Cache,
        thread: LoopThread,
    ) -> None:
        settings, config = spec.settings, spec.load_config()
        seed = saved["seed"] if saved else spec.seed
        kind: type[AfterBackwardStrategy] = AfterBackwardStrategy
        if settings.strategy == "fsdp" and group.size > 1:
            # Only here, since the import takes time.
            from tune_sgd.runners.function.sharded import ShardedLoopStrategy

            kind = ShardedLoopStrategy
        prepared, code = Prepared(group, seed, split_config(config), kind), spec.load_code()
        prepared.strategy.fsdp_wrap = code.get("fsdp_wrap", ())
        prepared.strategy.checkpoint_frozen = settings.checkpoint_frozen
        data = DataSettings(
            shard_data=settings.shard_data,
            data_seed=settings.data_seed,
            validation_samples=settings.validation_samples,
        )
        self.comm, self.loop = prepared.comm, Loop(prepared, data, self)
        self.results = Results(self.loop, spec.trial, settings.worst or {})
        self.has_returned = False
        self._settings = settings
        #: The checkpoint, for as long as it has yet to be loaded.
        self._saved = saved
        self._locals: guards.Locals | None = None
        if saved is not None:
            section.load_values(prepared, saved)
        train = code["train"]
        trial = TrialContext._of(self.loop, cache, spec.trial.folder)
        self.thread = PausedThread(lambda: self._run(train, config, trial), group.device, thread)

    def advance(self) -> None:
        self.has_returned = self.has_returned or self.thread.advance()

    def begin_loop(self) -> None:
        for loader in self.loop.loaders:
            loader.check_growth(self._settings.max_workers, self._settings.num_workers)
        self._locals = guards.Locals(self.loop.prepared)
        self.section = section.Section(self.loop, self.results)
        if self._saved is not None:
            self.section.load(self._saved)
            self.section.warn_of_undone_mutations(self._saved)
            self._saved = self._saved if self.loop.in_epoch else None
        self.thread.pause()

    def offer_pause(self) -> None:
        self.thread.check()
        if self.results.is_due:
            self._settle("the end of an iteration")
            self.thread.pause()
        else:
            self.results.check_silence()

    def begin_epoch(self) -> None:
        self.section.begin_epoch(is_resumed=self._saved is not None)

    def begin_batches(self) -> None:
        saved, self._saved = self._saved, None
        if saved is not None:
            # The top of a resumed epoch has now run twice. This undoes its second run.
            self.section.load(saved)

    def _run(self, train: Any, config: dict[str, Any], trial: TrialContext) -> None:
        try:
            with guards.refusing_rays_report():
                train(config, trial)
        finally:
            self.loop.leave()
        if not self.loop.prepared.is_built:
            self.comm.at("the function's return").gather(None)
            self.loop.prepared.finish_building()
            self.section = section.Section(self.loop, self.results)
        # Code after the loop runs again after a resume, so what it changes is not lost.
        self._locals = None
        self._settle("the function's return")

    def _settle(self, what: str) -> None:
        """Makes the ranks alike in all that a checkpoint holds once."""
        self.comm.at(what)
        self.loop.gradients.settle()
        self.loop.prepared.share_buffers()
        if self._locals is not None:
            self._locals.check()


class FunctionRunner(Runner[FunctionSettings]):
    checkpoint_fields = (section.FIELD,)
    _call: _Call | None = None

    def __init__(self, comm: Communicator) -> None:
        super().__init__(comm)
        self._cache, self._thread = Cache(), LoopThread()

    def set_up(self, spec: RunSpec[FunctionSettings], state: dict[str, Any] | None) -> None:
        self._spec, self._call = spec, _Call(spec, state, self.comm, self._cache, self._thread)
        self._call.advance()
        self._cache.drop_unused()

    def iterate(self) -> dict[str, Any]:
        call, start = self._call, time.perf_counter()
        assert call is not None, "set_up comes first"
        if call.loop.prepared.state.diverged:
            return call.results.skip()
        call.advance()
        return call.results.take(call.has_returned, time.perf_counter() - start)

    def state_dict(self, wanted: bool) -> dict[str, Any] | None:
        assert self._call is not None, "set_up comes first"
        return self._call.section.state_dict(wanted)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.tear_down()
        self.set_up(self._spec, state)

    def tear_down(self) -> None:
        self.detach()
        call, self._call = self._call, None
        if call is not None:
            call.thread.stop()

    def detach(self) -> None:
        if self._call is not None:
            self._call.comm.group = None
            self._call.loop.prepared.strategy.detach()
            # Loader subprocesses are forks, with copies of the group's sockets.
            for loader in self._call.loop.loaders:
                loader.stop_subprocesses()

    def attach(self, comm: Communicator) -> None:
        super().attach(comm)
        if self._call is not None and comm.size > 1:
            self._call.comm.group = comm
            if (strategy := self._call.loop.prepared.strategy).is_sharded:
                strategy.attach(comm)

    def models(self) -> list[Any]:
        return [] if self._call is None else self._call.loop.prepared.strategy.models

    def loop_thread(self) -> int | None:
        return self._thread.ident

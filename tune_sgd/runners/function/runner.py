"""`FunctionRunner`: runs the user's function in a thread, and pauses it at each result."""

import math
import sys
from typing import Any

from tune_sgd.checkpoint.encoding import split_config
from tune_sgd.data.cache import WarmCache
from tune_sgd.distributed.communicator import Communicator
from tune_sgd.errors import SettingsError, warn
from tune_sgd.runners.function import guards, section
from tune_sgd.runners.function.context import TrialContext
from tune_sgd.runners.function.loop import FunctionLoop, Hooks
from tune_sgd.runners.function.settings import FunctionSettings
from tune_sgd.runners.paused import LockstepCall, PausedRunner
from tune_sgd.runners.paused_thread import JobThread
from tune_sgd.settings.groups import DataSettings
from tune_sgd.settings.spec import RunSpec
from tune_sgd.strategies.after_backward import AfterBackwardStrategy
from tune_sgd.training import frames
from tune_sgd.training.lockstep_run import LockstepRun
from tune_sgd.training.results import Moment, ResultBuilder
from tune_sgd.utils.metrics import NO_METRIC, by_tune_name
from tune_sgd.utils.rehearsal import BATCHES

#: How long a loop may go without its first result until it warns. One with no end fails at ten
#: times as long, since Tune can stop a trial only at a result.
_PATIENCE = {"epoch": 10, "global_step": 1000}


class FunctionCall(LockstepCall[FunctionSettings], Hooks):
    """One call of the function. It first pauses as its loop begins, and then at each result."""

    _section: section.FunctionSection

    def __init__(
        self,
        spec: RunSpec[FunctionSettings],
        saved: dict[str, Any] | None,
        group: Communicator,
        thread: JobThread,
        cache: WarmCache,
    ) -> None:
        super().__init__(spec, saved, group, thread)
        settings = spec.settings
        code = spec.load_code()
        self._results = ResultBuilder(spec.trial, group.rank)
        self._results.worst = settings.worst or {}
        self._results.keeps_scored_weights = True
        kind: type[AfterBackwardStrategy] = AfterBackwardStrategy
        if settings.strategy == "fsdp" and group.size > 1:
            # Only here, since the import takes time.
            from tune_sgd.runners.function.sharded import ShardedLoopStrategy

            kind = ShardedLoopStrategy
        self._given_config = split_config(self.config)
        self.run = LockstepRun(group, self.seed, self._given_config, self._results, kind)
        self.run.strategy.fsdp_wrap = code.get("fsdp_wrap", ())
        self.run.strategy.checkpoint_frozen = settings.checkpoint_frozen
        self.run.statistics.wanted = settings.sync_batch_norm
        data = DataSettings(
            shard_data=settings.shard_data,
            data_seed=settings.data_seed,
            validation_samples=settings.validation_samples,
            shard_validation=settings.shard_validation,
        )
        self._loop = FunctionLoop(self.run, data, self)
        self._schedulers: guards.UnpreparedSchedulers | None = None
        if saved is not None:
            section.load_values(self._loop.prepared, saved)
            self._loop.seeds = section.saved_seeds(saved, self._given_config)
        self._train = code["train"]
        self._trial = TrialContext._of(self._loop, cache, spec.trial.folder)

    def take_metrics(self) -> dict[str, Any]:
        metrics = self._loop.reports.take()
        if not metrics and not self._results.latest and self.thread.has_ended:
            raise SettingsError(
                "The function returned without reporting anything, so Tune has no score for it. "
                "Call trial.report(val_loss=...) in its loop, in place of any tune.report."
            )
        self._results.may_overflow = self._loop.prepared.scales_loss
        return metrics

    def limit(self) -> Moment:
        loop = self._loop
        if loop.unit is None or loop.was_left or not loop.is_open:
            return self._results.moment
        most = sys.maxsize if loop.limit is None else loop.limit
        return Moment(most, math.inf) if loop.unit == "epoch" else Moment(math.inf, most)

    def state_dict(self, wanted: bool) -> dict[str, Any] | None:
        return self._section.state_dict(wanted)

    def begin_loop(self) -> None:
        settings = self.spec.settings
        for loader in self.run.loaders:
            loader.check_growth(settings.max_workers, settings.num_workers)
        self.run.state.data.note(self.run.loaders, self.run.comm, self.spec.trial)
        self._schedulers = guards.UnpreparedSchedulers(self._loop.prepared)
        self._section = section.FunctionSection(self._loop, self._given_config)
        if self.saved is not None:
            self._section.load(self.saved)
            if variables := self.saved[section.FIELD].get("variables"):
                self._section.variables.load_state_dict(variables)
            self._section.warn_of_undone_mutations(self.saved)
            self.saved = self.saved if self._loop.in_epoch else None
        self._pause()

    def offer_pause(self) -> None:
        self.thread.check()
        # A rehearsal cannot wait for the first report, which may be thousands of steps away.
        is_overdue = self.spec.rehearsal and self._steps() >= self._paused_at + BATCHES
        if self._loop.reports.has(self._results.required) or is_overdue:
            self.run.settle("the end of an iteration")
            if self._schedulers is not None:
                self._schedulers.check()
            self._pause()
        elif not self._results.latest:
            self._check_silence()

    def begin_epoch(self) -> None:
        self._section.begin_epoch(is_resumed=self.saved is not None)

    def begin_batches(self) -> None:
        if self.saved is not None:
            # The top of a resumed epoch has now run twice. This undoes its second run.
            self._section.load(self.saved)
            self.saved = None
        self._section.variables.begin_batches()

    def end_loop(self) -> None:
        if hasattr(self, "_section"):
            self._section.variables.end_loop()

    def _steps(self) -> int:
        return self.run.state.position.global_step

    def _pause(self) -> None:
        self._paused_at = self._steps()
        variables = self._section.variables
        variables.paused = frames.running_frames()
        try:
            self.thread.pause()
        finally:
            variables.paused = {}

    def _run(self) -> None:
        try:
            with guards.refusing_rays_report(), self._trial._joins.watching(self._train):
                self._train(self.config, self._trial)
        finally:
            self._loop.leave()
            self.run.state.scored.rest()
        if not self._loop.prepared.is_built:
            self.run.comm.at("the function's return").gather(None)
            self._loop.prepared.finish_building()
            self._section = section.FunctionSection(self._loop, self._given_config)
        self._schedulers = None
        self.run.settle("the function's return")

    def _check_silence(self) -> None:
        """Called whenever the loop goes on without having had a result."""
        if (unit := self._loop.unit) is None:
            return
        count = getattr(self.run.state.position, unit)
        if count == 10 * _PATIENCE[unit] and self._loop.limit is None:
            raise SettingsError(f"{self._silence()} If that is meant, give the loop its length.")
        if count == _PATIENCE[unit] and not self.run.comm.rank:
            warn(self._silence())

    def _silence(self) -> str:
        reported = by_tune_name(self._loop.reports.pending)
        if not reported:
            return "The loop has not called trial.report, so Tune can neither score nor stop it."
        missing = [key for key in self._results.required if key not in reported]
        return (
            f"{NO_METRIC} {missing} is reported, with no gradients left unapplied. The function "
            f"has reported {[*reported]}."
        )


class FunctionRunner(PausedRunner[FunctionSettings]):
    """Its cache, for `trial.cached`, outlives the calls."""

    checkpoint_fields = (section.FIELD,)

    def __init__(self, comm: Communicator) -> None:
        super().__init__(comm)
        self._cache = WarmCache()

    def set_up(self, spec: RunSpec[FunctionSettings], state: dict[str, Any] | None) -> None:
        super().set_up(spec, state)
        self._cache.drop_unused()

    def _new_call(
        self, spec: RunSpec[FunctionSettings], state: dict[str, Any] | None
    ) -> FunctionCall:
        return FunctionCall(spec, state, self.comm, self._thread, self._cache)

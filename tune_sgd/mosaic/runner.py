"""`ComposerRunner`: runs a Composer Trainer in each replica."""

import atexit
import os
import time
from typing import Any

import torch

from tune_sgd.checkpoint.encoding import split_config
from tune_sgd.checkpoint.file import common_fields
from tune_sgd.distributed.communicator import Communicator
from tune_sgd.distributed.rank_info import RankInfo
from tune_sgd.errors import SettingsError
from tune_sgd.mosaic.construction import construct
from tune_sgd.mosaic.pause import PauseCallback
from tune_sgd.mosaic.quiet_import import composer
from tune_sgd.mosaic.restore import RestoreCallback
from tune_sgd.mosaic.settings import ComposerSettings
from tune_sgd.runners.paused import PausedCall, PausedRunner
from tune_sgd.runners.paused_thread import JobThread
from tune_sgd.settings.spec import RunSpec
from tune_sgd.strategies.ddp import exchange_evenly
from tune_sgd.training import health
from tune_sgd.training.results import LossKeys, Moment, Result, ResultBuilder, Work, facts
from tune_sgd.training.schedule import reported_options
from tune_sgd.utils.metrics import is_score
from tune_sgd.utils.seeding import seed_all


class ComposerFit(PausedCall[ComposerSettings]):
    """One Trainer, and its `fit()`. Composer exchanges the gradients, and saves its own state."""

    def __init__(
        self,
        spec: RunSpec[ComposerSettings],
        saved: dict[str, Any] | None,
        group: Communicator,
        thread: JobThread,
    ) -> None:
        super().__init__(spec, saved, group, thread)
        self._comm = group
        self._saved_config = split_config(self.config)
        self._results = ResultBuilder(spec.trial, group.rank, LossKeys("loss/train/total", "(?!)"))
        keys = [*_log_keys(self.config), *(saved["metric_keys"] if saved else ())]
        self._results.keys = dict.fromkeys(keys)
        self._results.diverged = bool(saved and saved["diverged"])
        self._restore = RestoreCallback(self.config, saved)
        self.saved = None
        callbacks = [self._restore, PauseCallback(spec.settings.report_interval, self.thread.pause)]
        # Trainer(seed=...) comes too late for the model.
        seed_all(self.seed)
        init = spec.load_code()["trainer_init_per_worker"]
        keep = spec.settings.keep_loggers
        self._trainer, self._relay = construct(init, self.config, group, self.seed, keep, callbacks)
        self._state = self._trainer.state
        self._results.may_overflow = self._state.precision == composer.core.Precision.AMP_FP16
        if self._restore.rng_state is not None:
            self._trainer._rng_state = self._restore.rng_state
        if group.backend == "shm" and self._state.is_model_ddp:
            exchange_evenly(self._state.model, group)

    def start(self) -> None:
        """Building the Trainer has restored it, so `fit()` can wait for the first iteration."""

    def iterate(self) -> Result:
        state = self._state
        start = time.perf_counter()
        before = state.timestamp
        logged: dict[str, Any] = {}
        if self._results.diverged:
            self._skip()
        if self._results.diverged or before >= state.max_duration:
            # Time in other units stands still for a trial that no longer trains.
            stands_still = state.max_duration.unit.value not in ("ep", "ba")
            done = state.timestamp >= state.max_duration or stands_still
        else:
            logged = self._advance()
            done = self.thread.has_ended
        if self._results.diverged:
            self._results.modes = self._modes([*self._results.keys, *logged]) | self._results.modes
        now = state.timestamp
        moment = Moment(int(now.epoch), int(now.batch))
        work = Work(moment, int(now.sample - before.sample), time.perf_counter() - start)
        options = reported_options(state.optimizers[0].param_groups)
        known = facts(work, self._comm, self.seed, options)
        return self._results.build(logged, known) | {"done": done}

    def state_dict(self, wanted: bool) -> dict[str, Any] | None:
        saved = self._restore.save(self._state, wanted)
        if saved is None:
            return None
        weights, rest = saved
        results = self._results
        common = common_fields(
            [weights], self.seed, self._saved_config, results.diverged, results.keys
        )
        return common | {"composer": rest}

    def models(self) -> list[torch.nn.Module]:
        return [self._state.model]

    def close(self) -> None:
        super().close()
        # Not Trainer.close(), which waits for ranks that may be dead.
        self._trainer.engine.close()
        atexit.unregister(composer.Engine._close)

    def _run(self) -> None:
        self._trainer.fit()

    def _advance(self) -> dict[str, Any]:
        """Trains up to the next result. Returns what any rank logged, with the lowest's values."""
        self.thread.advance()
        is_finite = health.weights_are_finite([health.weight_norms(self.models())], self.models())
        ranks = self._comm.gather((self._relay.take(), is_finite))
        logged = {key: value for values, _ in reversed(ranks) for key, value in values.items()}
        self._results.judge(all(is_finite for _, is_finite in ranks), logged)
        return logged

    def _skip(self) -> None:
        """Advances Composer's own clock as training would, so that stop conditions are met."""
        now = self._state.timestamp
        interval = self.spec.settings.report_interval
        per_epoch = int(self._state.dataloader_len or 0) or max(1, int(now.batch))
        batch = int(now.batch) + int(interval[:-2]) * (1 if interval.endswith("ba") else per_epoch)
        self._state.timestamp = now.copy(batch=batch, epoch=batch // per_epoch)

    def _modes(self, keys: list[str]) -> dict[str, str]:
        """The modes that the Trainer's torchmetrics objects declare."""
        tables = [self._state.train_metrics or {}, *self._state.eval_metrics.values()]
        metrics = {name: metric for table in tables for name, metric in table.items()}
        modes = {}
        for key in filter(is_score, keys):
            is_higher = getattr(metrics.get(key.rpartition("/")[2]), "higher_is_better", None)
            if is_higher is not None or "entropy" in key.lower():
                modes[key] = "max" if is_higher else "min"
        return modes


class ComposerRunner(PausedRunner[ComposerSettings]):
    """Runs one `ComposerFit` at a time."""

    call_class = ComposerFit
    checkpoint_fields = ("composer",)

    def set_up(self, spec: RunSpec[ComposerSettings], state: dict[str, Any] | None) -> None:
        # An actor has these already. A replica in the calling process does not.
        for name, value in RankInfo().environment().items():
            os.environ.setdefault(name, value)
        super().set_up(spec, state)

    def detach(self) -> None:
        # Composer's DDP cannot move to another group. A trial builds again after any such change.
        self._close_call()


def _log_keys(config: dict[str, Any]) -> list[str]:
    keys = config.get("log_keys", ())
    if not isinstance(keys, list | tuple | set) or not all(isinstance(key, str) for key in keys):
        raise SettingsError(f"log_keys={keys!r} cannot be used. Give a list of metric names.")
    return list(keys)

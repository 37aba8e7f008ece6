"""`ComposerRunner`: runs a Composer Trainer in each replica."""

import atexit
import math
import os
import time
from typing import Any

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
from tune_sgd.runners.base import Runner
from tune_sgd.runners.paused_thread import LoopThread, PausedThread
from tune_sgd.settings.spec import RunSpec
from tune_sgd.strategies.ddp import exchange_evenly
from tune_sgd.training import health
from tune_sgd.training.schedule import reported_options
from tune_sgd.utils.metrics import WORST_LOSS, is_score, loss_diverged
from tune_sgd.utils.seeding import seed_all


class _Fit:
    """One Trainer, and its `fit()` in a thread."""

    def __init__(
        self,
        spec: RunSpec[ComposerSettings],
        saved: dict[str, Any] | None,
        comm: Communicator,
        thread: LoopThread,
    ) -> None:
        config = spec.load_config()
        self.comm = comm
        self.config = split_config(config)
        self.seed = spec.seed if saved is None else saved["seed"]
        #: Every key that was declared or reported. Tune ends a sweep at one that is missing.
        self.keys = dict.fromkeys([*_log_keys(config), *(saved["metric_keys"] if saved else ())])
        self.diverged = bool(saved and saved["diverged"])
        self._interval = spec.settings.report_interval
        self._thread = PausedThread(lambda: self.trainer.fit(), comm.device, thread)
        self._restore = RestoreCallback(config, saved)
        callbacks = [self._restore, PauseCallback(self._interval, self._thread.pause)]
        # Trainer(seed=...) comes too late for the model.
        seed_all(self.seed)
        init = spec.load_code()["trainer_init_per_worker"]
        keep = spec.settings.keep_loggers
        self.trainer, self.logger = construct(init, config, comm, self.seed, keep, callbacks)
        self.state = self.trainer.state
        if self._restore.rng_state is not None:
            self.trainer._rng_state = self._restore.rng_state
        if comm.backend == "shm" and self.state.is_model_ddp:
            exchange_evenly(self.state.model, comm)

    def iterate(self) -> dict[str, Any]:
        start, before = time.perf_counter(), self.state.timestamp
        logged: dict[str, Any] = {}
        if self.diverged:
            self._skip()
        if self.diverged or before >= self.state.max_duration:
            unit = self.state.max_duration.unit
            # Time in other units stands still for a trial that no longer trains.
            done = self.state.timestamp >= self.state.max_duration or unit.value not in ("ep", "ba")
        else:
            done = self._thread.advance()
            models = [self.state.model]
            finite = health.weights_are_finite([health.weight_norms(models)], models)
            ranks = self.comm.gather((self.logger.take(), finite))
            for values, _ in reversed(ranks):
                logged.update(values)
            may_overflow = self.state.precision == composer.core.Precision.AMP_FP16
            bad_loss = not may_overflow and loss_diverged(logged.get("loss/train/total"))
            self.diverged = bad_loss or not all(finite for _, finite in ranks)
        self.keys.update(dict.fromkeys(logged))
        # NaN, not the last value: nothing stale is repeated as new.
        result = {key: logged.get(key, math.nan) for key in self.keys}
        if self.diverged:
            result.update({key: self._worst(key) for key in result if is_score(key)})
        now, elapsed_s = self.state.timestamp, time.perf_counter() - start
        facts = {
            "epoch": int(now.epoch),
            "global_step": int(now.batch),
            **reported_options(self.state.optimizers[0].param_groups),
            "num_workers": self.comm.size,
            "backend": self.comm.backend,
            "seed": self.seed,
            "samples_per_s": int(now.sample - before.sample) / elapsed_s,
            "time_train_s": elapsed_s,
        }
        return facts | result | {"diverged": self.diverged, "done": done}

    def state_dict(self, wanted: bool) -> dict[str, Any] | None:
        if (saved := self._restore.save(self.state, wanted)) is None:
            return None
        common = common_fields([saved[0]], self.seed, self.config, self.diverged, self.keys)
        return common | {"composer": saved[1]}

    def close(self) -> None:
        self._thread.stop()
        # Not Trainer.close(), which waits for ranks that may be dead.
        self.trainer.engine.close()
        atexit.unregister(composer.Engine._close)

    def _skip(self) -> None:
        """Advances the time as training would, so that stop conditions are still met."""
        now, count = self.state.timestamp, int(self._interval[:-2])
        per_epoch = int(self.state.dataloader_len or 0) or max(1, int(now.batch))
        batch = int(now.batch) + count * (1 if self._interval.endswith("ba") else per_epoch)
        self.state.timestamp = now.copy(batch=batch, epoch=batch // per_epoch)

    def _worst(self, key: str) -> float:
        name = key.rpartition("/")[2]
        tables = [self.state.train_metrics or {}, *self.state.eval_metrics.values()]
        metric = next((table[name] for table in tables if name in table), None)
        if getattr(metric, "higher_is_better", None):
            bound = getattr(metric, "plot_lower_bound", None)
            return 0.0 if "Accuracy" in name else -WORST_LOSS if bound is None else float(bound)
        lower_is_better = getattr(metric, "higher_is_better", None) is False
        is_loss = any(word in key.lower() for word in ("loss", "entropy", "perplexity"))
        return WORST_LOSS if lower_is_better or is_loss else 0.0 if "Accuracy" in name else math.nan


class ComposerRunner(Runner[ComposerSettings]):
    checkpoint_fields = ("composer",)
    _fit: _Fit | None = None

    def __init__(self, comm: Communicator) -> None:
        super().__init__(comm)
        self._thread = LoopThread()

    def set_up(self, spec: RunSpec[ComposerSettings], state: dict[str, Any] | None) -> None:
        # An actor has these already. A replica in the calling process does not.
        for name, value in RankInfo().environment().items():
            os.environ.setdefault(name, value)
        self.tear_down()
        self._spec, self._fit = spec, _Fit(spec, state, self.comm, self._thread)

    def iterate(self) -> dict[str, Any]:
        assert self._fit is not None, "set_up comes first"
        return self._fit.iterate()

    def state_dict(self, wanted: bool) -> dict[str, Any] | None:
        assert self._fit is not None, "set_up comes first"
        return self._fit.state_dict(wanted)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.set_up(self._spec, state)

    def tear_down(self) -> None:
        fit, self._fit = self._fit, None
        if fit is not None:
            fit.close()

    def loop_thread(self) -> int | None:
        return self._thread.ident

    def detach(self) -> None:
        # Composer's DDP cannot move to another group. A trial builds again after any such change.
        self.tear_down()


def _log_keys(config: dict[str, Any]) -> list[str]:
    keys = config.get("log_keys", ())
    if not isinstance(keys, list | tuple | set) or not all(isinstance(key, str) for key in keys):
        raise SettingsError(f"log_keys={keys!r} cannot be used. Give a list of metric names.")
    return list(keys)

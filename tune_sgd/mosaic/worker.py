"""The worker that runs a Composer Trainer in each replica."""

from __future__ import annotations

import atexit
import math
import os
import time
from typing import Any

from tune_sgd.errors import SettingsError
from tune_sgd.metrics import WORST_LOSS, is_score, loss_diverged
from tune_sgd.mosaic.construction import construct
from tune_sgd.mosaic.fitting import Gate
from tune_sgd.mosaic.quiet_import import composer
from tune_sgd.mosaic.state import Keeper
from tune_sgd.replica import health
from tune_sgd.replica.schedule import reported_options
from tune_sgd.replica.worker import Saved, Worker, read_saved
from tune_sgd.seeding import seed_all
from tune_sgd.settings import Plan
from tune_sgd.sync.ddp import exchange_evenly
from tune_sgd.sync.group import Group
from tune_sgd.sync.seat import Seat


class _Run:
    def __init__(self, plan: Plan, saved: dict[str, Any] | None, group: Group) -> None:
        config = plan.open_config()
        self.group = group
        self.seed = plan.seed if saved is None else saved["seed"]
        #: Every key that was declared or reported. Tune ends a sweep at one that is missing.
        self.keys = dict.fromkeys([*_log_keys(config), *(saved["metric_keys"] if saved else ())])
        self.diverged = bool(saved and saved["diverged"])
        self.keeper, self.gate = Keeper(config, saved), Gate(plan.composer.report_interval)
        # Trainer(seed=...) comes too late for the model.
        seed_all(self.seed, group.device)
        init = plan.open_code()["trainer_init_per_worker"]
        callbacks = [self.keeper, self.gate]
        self.trainer, self.logger = construct(
            init, config, group, self.seed, plan.composer.keep_loggers, callbacks
        )
        self.state = self.trainer.state
        self._interval = plan.composer.report_interval
        if self.keeper.rng_state is not None:
            self.trainer._rng_state = self.keeper.rng_state
        if group.backend == "shm" and self.state.is_model_ddp:
            exchange_evenly(self.state.model, group)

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
            done = self.gate.advance(self.trainer, self.group.device)
            models = [self.state.model]
            finite = health.weights_are_finite([health.weight_norms(models)], models)
            ranks = self.group.gather((self.logger.take(), finite))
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
            "num_workers": self.group.size,
            "backend": self.group.backend,
            "seed": self.seed,
            "samples_per_s": int(now.sample - before.sample) / elapsed_s,
            "time_train_s": elapsed_s,
        }
        return facts | result | {"diverged": self.diverged, "done": done}

    def close(self) -> None:
        self.gate.stop()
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


class MosaicWorker(Worker):
    _run: _Run | None = None

    def build(self, plan: Plan, saved: Saved | None) -> None:
        state = None if saved is None else read_saved(saved, of_composer=True)
        # An actor has these already. A replica in the calling process does not.
        for name, value in Seat().environment().items():
            os.environ.setdefault(name, value)
        self._plan = plan
        self.close()
        self._run = _Run(plan, state, self.group)

    def load(self, saved: Saved) -> None:
        self.build(self._plan, saved)

    def iterate(self, *_: Any) -> dict[str, Any]:
        assert self._run is not None, "build comes first"
        return self._run.iterate()

    def state(self, wanted: bool) -> dict[str, Any] | None:
        run = self._run
        assert run is not None, "build comes first"
        state = run.keeper.save(run.state, run.seed, wanted)
        return state and state | {"diverged": run.diverged, "metric_keys": list(run.keys)}

    def close(self) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.close()

    def detach(self) -> None:
        # Composer's DDP cannot move to another group. A trial builds again after any such change.
        self.close()


def _log_keys(config: dict[str, Any]) -> list[str]:
    keys = config.get("log_keys", ())
    if not isinstance(keys, list | tuple | set) or not all(isinstance(key, str) for key in keys):
        raise SettingsError(f"log_keys={keys!r} cannot be used. Give a list of metric names.")
    return list(keys)

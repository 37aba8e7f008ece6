"""The results of a trial that has diverged: the worst scores, at no further cost."""

from __future__ import annotations

from typing import Any

from tune_sgd.metrics import stand_ins
from tune_sgd.replica.health import zeroed_weights
from tune_sgd.replica.position import Position
from tune_sgd.replica.run import Run


def skip_training(run: Run, num_steps: int | None) -> dict[str, Any]:
    """Advances the counters as training would, so that stop conditions are still met."""
    old = run.position
    epoch, batch, global_step = old.epoch, old.batch, old.global_step
    # A stream's length is known only from the epochs that it has been through.
    typical = (global_step - batch) // epoch if epoch else None
    per_epoch = run.train_feed.count(epoch, Position().cursor) or typical
    steps = num_steps or max(1, (per_epoch or 0) - batch)
    if per_epoch:
        epochs, batch = divmod(batch + steps, per_epoch)
    else:
        epochs, batch = (0, batch + steps) if num_steps else (1, 0)
    run.move_to(Position(epoch + epochs, global_step + steps, batch))
    return run.training_facts(samples=0, batches=0, elapsed_s=0.0)


def learn_validation_keys(run: Run, num_steps: int | None) -> None:
    """Validates once if the run never has: Tune ends a sweep at a result without its metric."""
    if not any(key.startswith("val_") for key in run.metric_keys):
        with zeroed_weights(run.parts.models):
            run.validate(num_steps, {})


def with_stand_ins(run: Run, result: dict[str, Any]) -> dict[str, Any]:
    counts = {key: result[key] for key in ("train_samples", "train_batches")}
    worst = stand_ins(run.metric_keys, run.operator.worst)
    return result | worst | counts | {"diverged": True}

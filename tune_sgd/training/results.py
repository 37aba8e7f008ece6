"""What a result holds beside the metrics that the loop gave."""

from typing import Any

from tune_sgd.training.state import TrainState

#: Keys that a result has without being reported.
FACTS = (
    *("epoch", "global_step", "lr", "num_workers", "seed", "train_samples", "samples_per_s"),
    *("time_train_s", "time_val_s", "time_setup_s", "restarts", "diverged"),
)
#: Tune or the trial would overwrite these, or act on them.
RESERVED = ("config", "diverged", "done", "training_iteration", "trial_id")
#: A diverged trial cannot reach a `break`, so one whose loop has no end stops after these results.
MOST_SKIPPED = 1000


def facts(
    state: TrainState, samples: int, elapsed_s: float, evaluation_s: float, done: bool
) -> dict[str, Any]:
    evaluation_s = min(evaluation_s, elapsed_s)
    training_s, comm = elapsed_s - evaluation_s, state.strategy.comm
    return {
        "epoch": state.position.epoch,
        "global_step": state.position.global_step,
        **state.schedule.values_in_use(),
        "num_workers": comm.size,
        "backend": comm.backend,
        "seed": state.seed,
        "train_samples": samples,
        "samples_per_s": samples / training_s if training_s else 0.0,
        "time_train_s": training_s,
        "time_val_s": evaluation_s,
        "diverged": state.diverged,
        "done": done,
    }

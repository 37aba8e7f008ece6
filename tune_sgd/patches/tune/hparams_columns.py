"""Without this, TensorBoard's HParams tab shows the hyperparameters of one trial only."""

from typing import Any

from tune_sgd.patches.tune.base import Around, workaround


@workaround("ray.tune.logger.TBXLoggerCallback", "_try_log_hparams")
def show_all_columns(logger: Any, trial: Any, result: dict[str, Any]) -> Around:
    # TensorBoard takes its columns from the first list of them that it finds. With no such list,
    # it collects them from all trials.
    writer = logger._trial_writer[trial].file_writer
    add = writer.add_summary
    writer.add_summary = lambda summary: (
        summary.value[0].tag == "_hparams_/experiment" or add(summary)
    )
    yield None
    vars(writer).pop("add_summary", None)

"""Reading and changing a Ray Dataset's plan. Importing this module does not import Ray."""

import os
from typing import Any

from tune_sgd.patches.changes import refusing_if_changed, replace

_IF_CHANGED = "a Ray Dataset's rows cannot be read in an order that a resume repeats"


def check_pipelines() -> None:
    """Has Ray Data run the checks of `data_checks.py` before each pipeline of this process."""
    name = "RAY_DATA_EXECUTION_CALLBACKS"
    ours = "tune_sgd.patches.data_checks.PipelineChecks"
    others = os.getenv(name, "")
    if ours not in others:
        os.environ[name] = f"{others},{ours}".lstrip(",")


def repeatable_copy(original: Any, seed: int) -> Any:
    """A copy with settings of its own, whose shuffles that vary by execution vary by `seed`."""
    with refusing_if_changed(_IF_CHANGED):
        dataset = type(original).copy(original)
        context = original.context.copy()
        plan = original._logical_plan
        replace(dataset, _context=context, _logical_plan=type(plan)(plan.dag, context))
        replace(context.execution_options, preserve_order=True)
        replace(context, enable_progress_bars=False, print_on_execution_start=False)
        # Left alone, Ray counts this process's executions, and so starts again after a resume.
        replace(context, _execution_idx=seed % 2**31)
        # A task that waits for a paused epoch to read on would keep the CPU that validation needs.
        replace(context, _max_num_blocks_in_streaming_gen_buffer=None)
    return dataset


def unseeded_step(dataset: Any) -> str | None:
    """The name of the first step of the dataset's plan that is random and has no seed."""
    with refusing_if_changed(_IF_CHANGED):
        steps = dataset._logical_plan.dag.post_order_iter()
        return next((step.name for step in steps if is_unseeded(step)), None)


def is_unseeded(step: Any) -> bool:
    from ray.data._internal.logical import operators
    from ray.data.datasource import FileBasedDatasource

    if getattr(getattr(step, "fn", None), "__name__", None) == "random_sample":
        return step.fn_args[0].seed is None
    source = step.datasource if isinstance(step, operators.Read) else None
    if isinstance(step, operators.ListFiles):
        # For shuffle="files", the factory makes up a new seed from the clock at each call.
        factory = step.shuffle_config_factory
        shuffle: Any = factory() if factory() is factory() else "files"
    elif isinstance(step, operators.RandomShuffle | operators.RandomizeBlocks):
        shuffle = step.seed_config
    elif isinstance(source, FileBasedDatasource):
        shuffle = source._shuffle
    else:
        # Other steps and sources, such as Parquet's, may have these too.
        shuffle = getattr(source, "_shuffle", None) or getattr(step, "seed_config", None)
    return shuffle is not None and getattr(shuffle, "seed", None) is None

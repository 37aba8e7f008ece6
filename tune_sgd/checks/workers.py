"""One worker against the trial's count: they must get the same gradients and metrics."""

import math
import re
from typing import Any

import numpy as np

from tune_sgd.checks import differences
from tune_sgd.checks.differences import LEARNING, Difference, Numbers
from tune_sgd.checks.findings import Finding
from tune_sgd.checks.rehearser import Rehearser, Run
from tune_sgd.settings.spec import RunSpec
from tune_sgd.utils.rehearsal import BATCHES

#: For the gradients and the scores in float32, and with fewer digits.
_TOLERANCE = {False: 1e-3, True: 3e-2}
#: A mean of batch means, or the root of a mean, is slightly off on parts of the batches.
_TRAINING_TOLERANCE = 0.05
#: FSDP says that no worker should hold the whole model, so only a run this small is tried on one.
_MOST_UNSHARDED_BYTES = 1 << 30
_HELD_OUT = re.compile(r"(?:^|[_/])(val|valid|validation|eval|test|dev)(?:$|[_/])")


def is_needed(spec: RunSpec[Any], workers: int) -> bool:
    """Whether a batch is cut into parts."""
    settings = spec.settings
    has_turns = (getattr(settings, "virtual_workers", None) or 1) > 1
    return workers > 1 or has_turns or bool(getattr(settings, "micro_batch_size", None))


def compare(rehearser: Rehearser, with_metrics: bool = True) -> Finding:
    first = rehearser.plain()
    if cause := _why_not(first):
        return Finding("workers", "skipped", f"Here {cause}.")
    if rehearser.spec.is_sharded and rehearser.workers > 1 and _is_large(first):
        detail = "Under FSDP, this model is too large to rehearse on one worker."
        return Finding("workers", "skipped", detail, is_missed=True)
    if not _fits_one_worker(rehearser, first):
        detail = "A whole batch may not fit into one worker's memory."
        return Finding("workers", "skipped", detail, is_missed=True)
    alone = {0: rehearser.alone(0)}
    if _training_batches(alone[0]) != _training_batches(first):
        return Finding("workers", "skipped", "The code sizes its batch by the number of workers.")
    tolerance = _TOLERANCE[first.notes.is_coarse]
    scores = rehearser.spec.trial.metrics

    def numbers(run: Run, other: Run) -> Numbers:
        return _numbers(run, other, with_metrics, rehearser.workers)

    def pair(seed: int) -> tuple[Numbers, Numbers]:
        split = rehearser.plain(seed)
        alone[seed] = alone.get(seed) or rehearser.alone(seed)
        return numbers(alone[seed], split), numbers(split, alone[seed])

    def control(seed: int, has_other_draws: bool) -> Numbers:
        has_other_draws |= first.notes.has_fixed_batches
        run = rehearser.alone(seed, jitter=first.jitter, draws=2 * seed + has_other_draws)
        return numbers(run, rehearser.plain(seed))

    def slowed() -> Numbers:
        return numbers(rehearser.alone(0, is_slowed=True), first)

    def tolerance_of(name: str) -> float:
        is_strict = name == LEARNING or name in scores or _HELD_OUT.search(name)
        return tolerance if is_strict else _TRAINING_TOLERANCE

    parts = _parts(rehearser)
    found = differences.true_difference(pair, control, slowed, tolerance_of)
    if found is None:
        return Finding("workers", "same", f"One worker agrees with {parts}.")
    if found.name != LEARNING:
        return Finding("workers", "differs", _about_metric(found, first, parts, rehearser.spec))
    widths = [notes.widths[:BATCHES] for notes in first.ranks]
    is_padded = rehearser.workers > 1 and any(w != alone[0].notes.widths[:BATCHES] for w in widths)
    detail = _about_gradients(found, first, parts, rehearser.spec, is_padded)
    return Finding("workers", "differs", detail)


def _why_not(run: Run) -> str | None:
    if not _training_batches(run):
        return "no loader is prepared, so each worker makes batches of its own"
    return run.notes.depends_on_ranks


def _training_batches(run: Run) -> list[int]:
    """The lengths of the first two, since a framework may have read further ahead."""
    return [total for role, total in run.notes.batches if role == "training"][:2]


def _is_large(run: Run) -> bool:
    return sum(notes.memory for notes in run.ranks) > _MOST_UNSHARDED_BYTES


def _fits_one_worker(rehearser: Rehearser, run: Run) -> bool:
    """On a GPU, torch raises if it does not. The kernel would kill the process."""
    settings = rehearser.spec.settings
    part = max(_training_batches(run)) / rehearser.workers
    turns = (getattr(settings, "virtual_workers", None) or 1) / rehearser.workers
    at_once = min(part / max(turns, 1), getattr(settings, "micro_batch_size", None) or part)
    need = sum(notes.memory for notes in run.ranks) * part / at_once
    return need < 0.8 * (run.notes.free_memory + run.notes.memory)


def _numbers(run: Run, other: Run, with_metrics: bool, workers: int) -> Numbers:
    """What can be compared with the `other` run."""
    own = run.notes.iterations[0]
    theirs = other.notes.iterations[0]
    learning = differences.gradients_of(run, 0)
    # A scaler may skip an update on one count only, and code may scale its rate by the workers.
    if own.update_count != theirs.update_count:
        return Numbers([], {}, None)
    for number, (update, their) in enumerate(zip(own.updates, theirs.updates, strict=False)):
        if not np.allclose(update.rates, their.rates, atol=0):
            return Numbers(learning[: number + 1], {}, own.draws)
    if not learning:
        learning = [differences.summed(run, lambda each: each.pending, 0)]
        learning += [differences.summed(run, lambda each: each.change, 0)]
    metrics = differences.metrics_of(run, 0) if with_metrics else {}
    their_metrics = differences.metrics_of(other, 0)
    for key in metrics.keys() & their_metrics.keys():
        if {*metrics[key], *their_metrics[key]} == {1, workers}:
            del metrics[key]  # The number of workers, by another name.
    return Numbers(learning, metrics, own.draws)


def _parts(rehearser: Rehearser) -> str:
    settings = rehearser.spec.settings
    if virtual := getattr(settings, "virtual_workers", None):
        return f"{virtual} virtual workers"
    return f"{rehearser.workers} workers" if rehearser.workers > 1 else "its micro-batches"


def _about_gradients(
    found: Difference, run: Run, parts: str, spec: RunSpec[Any], is_padded: bool
) -> str:
    lines = run.notes.lines
    weigh = spec.settings.advice.loss_weight
    start = f"With {parts}, the gradient differs from one worker's by {min(found.size, 1):.1%}."
    if "autograd.grad" in lines:
        return (
            f"{start} At {lines['autograd.grad']}, autograd.grad gives the gradient of a worker's "
            "own part of the batch. Read `.grad` after backward() instead, or use one worker."
        )
    is_shrunk = found.size < math.inf and _is_shrunk(found)
    if is_padded and not is_shrunk:
        start += (
            " Each worker pads its part of a batch to another length. If the model's output "
            "depends on that, mask or pack the padding inside the model, or pad to a fixed length. "
            "If not, the cause is in the loss."
        )
    start += f" The loss comes from {lines['loss']}." if "loss" in lines else ""
    if is_shrunk:
        return (
            f"{start} It looks like a sum over the batch, perhaps divided by a constant, but the "
            "parts of a batch are averaged. Use reduction='mean', or divide by the batch's length."
            f"{spec.settings.advice.summed_loss} If it is a mean over what a part may lack: "
            f"{weigh} what it is a mean over."
        )
    return (
        f"{start} Each worker computes the loss on its own part of a batch, so it must be a mean "
        f"over samples. For a mean over something else, such as tokens or a mask: {weigh} what "
        "the loss is a mean over. Make each sum over samples a mean. If the loss compares samples, "
        "as a contrastive or dice loss does, gather its inputs from all workers first. A hook "
        "that clamps gradients, and a running statistic, do this too."
    )


def _is_shrunk(found: Difference) -> bool:
    """Whether the gradient has its direction, and at most about half its length."""
    ratio = float(found.found @ found.expected / (found.expected @ found.expected or 1))
    return ratio < 0.6 and differences.distance(found.expected * ratio, found.found) < 0.1


def _about_metric(found: Difference, run: Run, parts: str, spec: RunSpec[Any]) -> str:
    line = run.notes.lines.get(found.name)
    is_held_out = _HELD_OUT.search(found.name) or found.name in spec.trial.metrics
    is_split = is_held_out and getattr(spec.settings, "shard_validation", None) is not False
    return (
        (f"At {line}: " if line else "")
        + f"{found.name!r} is {differences.shown(found.expected)} on one worker, but "
        f"{differences.shown(found.found)} with {parts}. Each worker computes it from its own "
        "part of the data, and their values are averaged. So report a mean over the samples that "
        "the worker has seen: count them in the loop, in place of a length such as "
        "len(train_set). For anything else, gather the workers' rows first."
        + (" For a validation score, set shard_validation=False." if is_split else "")
    )

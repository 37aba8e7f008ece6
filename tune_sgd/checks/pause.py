"""Paused against unbroken: the second iteration must not show that a checkpoint came before it."""

import numpy as np

from tune_sgd.checks import differences
from tune_sgd.checks.differences import LEARNING, Numbers
from tune_sgd.checks.findings import Finding
from tune_sgd.checks.rehearser import Rehearser, Run

_TOLERANCE = 1e-5


def compare(rehearser: Rehearser) -> Finding:
    first = rehearser.plain()
    if first.notes.is_cut_off:
        detail = "The loop makes its own batches, and gave no result in its first steps."
        return Finding("pause", "skipped", detail)
    if len(first.results) < 2:
        return Finding("pause", "skipped", "The trial ends or diverges at its first result.")

    def pair(seed: int) -> tuple[Numbers, Numbers]:
        return _numbers(rehearser.plain(seed), 1), _numbers(rehearser.resumed(seed), 0)

    def control(seed: int, _: bool) -> Numbers:
        return _numbers(rehearser.control(seed, jitter=first.jitter), 1)

    def slowed() -> Numbers:
        return _numbers(rehearser.control(0, is_slowed=True), 1)

    found = differences.true_difference(pair, control, slowed, lambda name: _TOLERANCE)
    if found is None:
        return Finding("pause", "same", "A trial goes on from a checkpoint as if unbroken.")
    advice = rehearser.spec.settings.advice
    what = f"the model learns otherwise, by {min(found.size, 1):.2%}"
    if found.name != LEARNING:
        line = first.notes.lines.get(found.name)
        what = (
            f"{found.name!r} is {differences.shown(found.found)} in place of "
            f"{differences.shown(found.expected)}" + (f" (at {line})" if line else "")
        )
    return Finding(
        "pause",
        "differs",
        f"After a pause, {what}. So the loop changes something that no checkpoint holds, such as "
        f"an object or a generator of its own, or an iterator. {advice.lost_state} "
        "Until then no scheduler may pause trials, and a crashed one starts again from its top.",
    )


def _numbers(run: Run, number: int) -> Numbers:
    if len(run.results) <= number:
        return Numbers([], {}, None)
    iteration = run.notes.iterations[number]
    rates = [rate for update in iteration.updates for rate in update.rates]
    learning = [np.array([float(iteration.update_count)]), np.array(rates)]
    learning += differences.gradients_of(run, number)
    learning += [differences.summed(run, lambda each: each.change, number)]
    return Numbers(learning, differences.metrics_of(run, number), None)
